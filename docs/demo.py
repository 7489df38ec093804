"""The main job on the README's example: record, pass, slow the step, fail."""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

README = Path(__file__).parents[1] / "README.md"
STEP = "recbench(model, batch)"
# Wide, so that the demo also holds on a laptop that is busy with other things.
INI = "[pytest]\nrecbench_tolerance = 50%\n"


def pytest(folder, title, *args, expect):
    print(f"\n### {title}\n$ pytest {' '.join(args)}", flush=True)
    quiet = ["-q", "--disable-warnings", "--show-capture=no", "-p", "no:randomly"]
    command = [sys.executable, "-m", "pytest", *quiet, "--recbench-json=results.json", *args]
    status = subprocess.run(command, cwd=folder, check=False).returncode
    if status != expect:
        sys.exit(f"pytest exited with {status}, and {expect} was expected")
    return json.loads((folder / "results.json").read_text())["benchmarks"]


def main():
    example = re.search(r"```python\n(.*?)```", README.read_text(), re.DOTALL)[1]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "pytest.ini").write_text(INI)
        (folder / "test_ebc.py").write_text(example)
        recorded = pytest(folder, "Record", "--benchmark-update-baselines", expect=0)
        pytest(folder, "Unchanged code passes", expect=0)

        delay = round(max(each["metrics"]["latency_p50_ms"] for each in recorded) * 6 / 1000, 4)
        slowed = f"recbench(lambda batch: (time.sleep({delay}), model(batch)), batch)"
        (folder / "test_ebc.py").write_text("import time\n" + example.replace(STEP, slowed))
        (result,) = pytest(folder, f"A step with {delay} s of sleep fails", "-k", "row", expect=1)
        if result["verdict"] != "regressed":
            sys.exit(f"the verdict is {result['verdict']}, and regressed was expected")
    print("\nThe gate passed the unchanged step, and failed the slow one.")


if __name__ == "__main__":
    main()
