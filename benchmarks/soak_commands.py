"""Interrupts each command that rewrites baselines, checks that nothing is lost, and repeats it.

A command is stopped before each of its writes, and at seeded random calls of Python functions.
Usage: soak_commands.py [random points for each command] [seed] [the start of a command]
"""

import collections
import errno
import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from pytest_recbench._cli import accept, mv, prune, resolve  # noqa: F401 (forks then start warm)
from pytest_recbench._cli.main import main

TEST = """
@pytest.mark.perf_benchmark(device="cpu", world_size=1, warmup=0, steps=3, samples={samples})
def {name}(recbench):
    recbench(time.sleep, 0.001)
"""
ENVIRONMENT = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": "pytest_recbench.plugin"}
WRITES = ("os.rename", "os.remove", "os.chmod", "subprocess.Popen")


def press_ctrl_c():
    raise KeyboardInterrupt


def fill_the_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def git(folder, *args, check=True):
    command = ["git", "-c", "user.name=soak", "-c", "user.email=soak@example.invalid", *args]
    return subprocess.run(command, cwd=folder, check=check, capture_output=True).stdout


def commit(folder):
    git(folder, "add", "--all")
    git(folder, "commit", "--no-gpg-sign", "--message=A change")


def pytest(folder, *args):
    command = [sys.executable, "-B", "-m", "pytest", "-p", "no:cacheprovider", *args]
    subprocess.run(
        command, cwd=folder, env=os.environ | ENVIRONMENT, capture_output=True, check=True
    )


def write_tests(path, **samples):
    tests = (TEST.format(name=name, samples=amount) for name, amount in samples.items())
    path.write_text("import time, pytest\n" + "".join(tests))


def before_prune(folder):
    write_tests(folder / "test_a.py", test_one=1)
    (folder / "test_b.py").unlink()


def before_accept(folder):
    git(folder, "mv", "test_a.py", "test_c.py")
    pytest(folder, "--recbench-json=results.json", "--recbench-explain", "--recbench-fail-on=none")


def before_resolve(folder):
    git(folder, "branch", "theirs")
    for branch in ("theirs", "main"):
        git(folder, "checkout", branch)
        for path in folder.glob("baselines/*/test_a.json"):
            path.write_text(path.read_text().replace('"test_two"', f'"test_{branch}"'))
        commit(folder)
    git(folder, "merge", "theirs", check=False)


COMMANDS = {
    "prune --remove": before_prune,
    "mv test_a.py sub/test_c.py": None,
    "mv test_a.py::test_one test_a.py::test_new": None,
    "mv test_a.py::test_one test_b.py": None,
    "accept results.json": before_accept,
    "resolve": before_resolve,
}


def run(folder, command, fault=None, write=None, call=None):
    """In a fork, with the fault at that write or call. Returns how many it made of each."""
    reader, writer = os.pipe()
    if child := os.fork():
        os.close(writer)
        with os.fdopen(reader) as counts:
            text = counts.read()
        os.waitpid(child, 0)
        return text and json.loads(text)
    writes, calls = itertools.count(), itertools.count()

    def on_event(event, args):
        is_write = event == "open" and "baselines" in str(args[0]) and "w" in str(args[1])
        if (is_write or event in WRITES) and next(writes) == write:
            fault()

    def on_call(frame, event, argument):
        if next(calls) == call:
            fault()

    try:
        os.chdir(folder)
        os.environ.update(ENVIRONMENT, TMPDIR=str(folder.parent))
        sys.dont_write_bytecode = True
        for descriptor in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        sys.addaudithook(on_event)
        sys.settrace(on_call if write is None else None)
        main(command.split())
        sys.settrace(None)
        os.write(writer, json.dumps([next(writes), next(calls)]).encode())
    finally:
        os._exit(0)


def contents(folder):
    """Each entry and each breakdown, by its file and key. A file that is no JSON counts as one."""
    found = {}
    for path in filter(Path.is_file, folder.glob("baselines/*/**/*")):
        text = path.read_text()
        try:
            if path.suffix == ".jsonl":
                members = {key: rest for key, *rest in map(json.loads, text.splitlines()[1:])}
            else:
                members = json.loads(text)["benchmarks"]
        except ValueError:
            members = {None: text}
        for key, member in members.items():
            found[path.relative_to(folder / "baselines"), key] = json.dumps(member)
    return found


def has_lost(before, now, after):
    def amounts(state):
        return collections.Counter((path.parts[0], path.suffix) for path, _ in state)

    now = {place: text for place, text in now.items() if place[0].suffix != ".tmp"}
    old, present, new = (set(state.values()) for state in (before, now, after))
    is_whole = old & new <= present <= old | new
    return not is_whole or bool((amounts(before) & amounts(after)) - amounts(now))


def soak_command(start, command, points, rng):
    """Returns the number of interruptions, and what went wrong."""
    work = start.with_name("work")

    def fresh():
        shutil.rmtree(work, ignore_errors=True)
        return shutil.copytree(start, work)

    writes, calls = run(fresh(), command)
    before, after = contents(start), contents(work)
    wrong = [] if before != after else [f"{command} changed nothing"]
    trials = [(f, n, None) for n in range(writes) for f in (kill, press_ctrl_c, fill_the_disk)]
    trials += [
        (rng.choice([kill, press_ctrl_c]), None, rng.randrange(calls)) for _ in range(points)
    ]
    for fault, write, call in trials:
        run(fresh(), command, fault, write, call)
        what = f"{command}, after {fault.__name__} at write {write} or call {call}"
        if has_lost(before, contents(work), after):
            wrong.append(f"{what}: something was lost")
        run(work, command, write=-1)
        if contents(work) != after or git(work, "ls-files", "--unmerged"):
            wrong.append(f"{what}: a second run did not finish the work")
    return len(trials), wrong


def soak_commands(folder, points="50", seed="0", only=""):
    recorded, rng = folder / "recorded", random.Random(int(seed))
    recorded.mkdir(parents=True)
    (recorded / "pytest.ini").write_text("[pytest]\n")
    write_tests(recorded / "test_a.py", test_one=1, test_two=2)
    write_tests(recorded / "test_b.py", test_three=3)
    pytest(recorded, "--benchmark-update-baselines", "--recbench-record-launches=1")
    git(recorded, "init", "--initial-branch=main", "--template=")
    commit(recorded)
    total, wrong = 0, []
    for number, (command, prepare) in enumerate(COMMANDS.items()):
        if not command.startswith(only):
            continue
        start = shutil.copytree(recorded, folder / f"start{number}")
        if prepare:
            prepare(start)
        trials, found = soak_command(start, command, int(points), rng)
        total, wrong = total + trials, wrong + found
    print(*wrong, f"{total} interruptions of commands, {len(wrong)} wrong", sep="\n")
    return bool(wrong)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        sys.exit(soak_commands(Path(name), *sys.argv[1:]))
