"""Plants ten causes in a sharded model, and counts how often the failure names the right one first.

It does so against a stored baseline, and against the base. Usage: causes.py [stored|against]
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

TEST = """
import time
import pytest, torch, torch.distributed as dist
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from plant import PLANTED

TABLES = [EmbeddingBagConfig(20_000, 64, f"t{i}", feature_names=[f"f{i}"]) for i in range(8)]

def check_ids(batch):
    return sum(1 for each in batch.values().tolist() if each >= 0 and each % 7 != 8)

def fetch_config():
    time.sleep(0.015)

def log_progress():
    time.sleep(0.02)

class Model(torch.nn.Module):
    def __init__(self, planted):
        super().__init__()
        self.planted = planted
        self.sparse = EmbeddingBagCollection(TABLES, device="meta")
        width = 2048 if planted == "wider layer" else 64
        self.dense = torch.nn.Sequential(torch.nn.Linear(512, width), torch.nn.Linear(width, 1))
        self.statistics = torch.zeros(2**22 if planted == "larger collective" else 16)
        self.cache = torch.ones(2**22 if planted == "held memory" else 1)

    def forward(self, batch):
        planted = self.planted
        pooled = self.sparse(batch).values()
        if planted == "new operator":
            pooled.sort()
        if planted == "python loop":
            check_ids(batch), check_ids(batch)
        if planted == "sleep":
            fetch_config()
        if planted == "straggler" and dist.get_rank() == 1:
            log_progress()
        if planted == "new collective":
            dist.broadcast(pooled.detach(), 0)
        if planted == "large copy":
            pooled.repeat(16, 1)
        dist.all_reduce(self.statistics)
        return self.dense(pooled)

@pytest.mark.parametrize("cause", CAUSES)
def test_it(recbench, sharded_module, vbkjt_batch, cause):
    planted = cause if PLANTED else None
    model = sharded_module(Model(planted), "row_wise" if planted == "sharding" else "table_wise")
    with torch.no_grad():
        recbench(model, vbkjt_batch(TABLES, pooling=20, variable=False))
"""

# Each planted cause, and the kind and the end of the name of the right answer.
CAUSES = {
    "new operator": ("operator", "aten::sort"),
    "wider layer": ("operator", "aten::addmm"),
    "python loop": ("function", "check_ids"),
    "sleep": ("function", "fetch_config"),
    "straggler": ("straggler", "rank 1"),
    "new collective": ("collective", "c10d::broadcast_"),
    "larger collective": ("collective", "c10d::allreduce_"),
    "large copy": ("operator", "aten::repeat"),
    "held memory": ("memory", ""),
    "sharding": ("plan", ""),
}


def pytest(folder, planted, *args):
    (folder / "plant.py").write_text(f"PLANTED = {planted}\n")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:randomly",
        "--recbench-json=out.json",
    ]
    done = subprocess.run(
        [*command, *args], cwd=folder, capture_output=True, text=True, check=False
    )
    results = json.loads((folder / "out.json").read_text())["benchmarks"]
    if len(results) != len(CAUSES):
        sys.exit(done.stdout)
    return {each["id"].partition("[")[2][:-1]: each for each in results}


def score(mode, results):
    right = 0
    for planted, (kind, name) in CAUSES.items():
        causes = (results[planted]["explanation"] or {}).get("causes") or [{}]
        first = causes[0]
        is_right = first.get("kind") == kind and name in first["name"]
        right += is_right
        shown = " ".join(first.get(key, "") for key in ("kind", "name", "detail"))
        print(
            f"{'right' if is_right else 'WRONG'}  {planted}: {results[planted]['verdict']}, {shown}"
        )
    print(f"{mode}: the right cause came first in {right} of {len(CAUSES)}\n", flush=True)


def main(modes):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "pytest.ini").write_text("[pytest]\n")
        (folder / "test_it.py").write_text(f"CAUSES = {list(CAUSES)}\n{TEST}")
        (folder / "plant.py").write_text("PLANTED = False\n")
        git = ["git", "-c", "user.name=causes", "-c", "user.email=causes@example.invalid"]
        for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Base"]):
            subprocess.run([*git, *command], cwd=folder, check=True)
        if "stored" in modes:
            pytest(folder, False, "--benchmark-update-baselines")
            score("stored", pytest(folder, True))
        if "against" in modes:
            score("against", pytest(folder, True, "--recbench-against=HEAD"))


if __name__ == "__main__":
    main(sys.argv[1:] or ["stored", "against"])
