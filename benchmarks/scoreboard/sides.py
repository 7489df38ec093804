"""Reads the files in cases/, and splits each into its two sides. README.md defines the marks."""

import ast
import re
from dataclasses import dataclass
from pathlib import Path

CASES = Path(__file__).parent / "cases"
SHARED = "models.py"
MARKS = re.compile(r"  # ((?:before|after|guilty|site)(?:, (?:guilty|site))?)$")


@dataclass(frozen=True)
class Case:
    file: str
    test: str
    # Both are None for a harmless change. The trace is "none" where only a clock can tell.
    source: str | None
    trace: str | None
    # As "file.py:LINE", after the change.
    guilty: frozenset[str]
    sites: frozenset[str]

    @property
    def id(self):
        return f"{self.file}::{self.test}"

    @property
    def name(self):
        return f"{self.file.removeprefix('test_')[:-3]}/{self.test.removeprefix('test_')}"

    @property
    def harmless(self):
        return self.source is None


def load():
    """Returns the cases, and the files before and after the change as texts by name."""
    cases, before, after = [], {}, {}
    for path in sorted(CASES.glob("*.py")):
        text = path.read_text()
        if path.name == SHARED:
            before[SHARED] = after[SHARED] = text
            continue
        file = f"test_{path.name}"
        tree = ast.parse(text)
        lines = marked_lines(text, tree)
        old = [line for line in lines if "after" not in line.marks]
        new = [line for line in lines if "before" not in line.marks]
        before[file] = "".join(f"{line.code}\n" for line in old)
        after[file] = "".join(f"{line.code}\n" for line in new)
        cases += cases_of(file, tree, lines, new)
    return sorted(cases, key=lambda case: case.harmless), before, after


@dataclass
class Line:
    number: int
    code: str
    marks: set[str]


def marked_lines(text, tree):
    statements = {node.lineno: node for node in ast.walk(tree) if isinstance(node, ast.stmt)}
    raw = text.splitlines()
    lines = [Line(number, MARKS.sub("", code), set()) for number, code in enumerate(raw, 1)]
    for number, code in enumerate(raw, 1):
        if not (found := MARKS.search(code)):
            continue
        marks = set(found[1].split(", "))
        lines[number - 1].marks |= marks
        if node := statements.get(number):
            # A block exists on one side as a whole, but its body is not guilty with its header.
            spread = marks & {"before", "after"} if hasattr(node, "body") else marks
            first = min(each.lineno for each in [node, *getattr(node, "decorator_list", [])])
            for line in lines[first - 1 : node.end_lineno]:
                line.marks |= spread
    return lines


def cases_of(file, tree, lines, new):
    start = 0
    for node in tree.body:
        if not (isinstance(node, ast.FunctionDef) and node.name.startswith("test_")):
            continue
        # The helpers above a test belong to it.
        own = range(start + 1, node.end_lineno + 1)
        start = node.end_lineno
        fields = dict(re.findall(r"^(Source|Trace): (\S+)$", ast.get_docstring(node), re.M))
        guilty, sites = (places(file, new, own, mark) for mark in ("guilty", "site"))
        case = Case(file, node.name, fields.get("Source"), fields.get("Trace"), guilty, sites)
        if not any(line.marks & {"before", "after"} for line in lines if line.number in own):
            raise ValueError(f"{case.name} marks no line as before or after")
        needed = not file.startswith("test_harmless")
        if any(bool(label) != needed for label in (case.source, case.trace, guilty)):
            raise ValueError(
                f"{case.name}: a regression has Source, Trace and a guilty line, "
                "and a harmless change has none of them"
            )
        yield case


def places(file, lines, own, mark):
    return frozenset(
        f"{file}:{number}"
        for number, line in enumerate(lines, 1)
        if line.number in own and mark in line.marks
    )
