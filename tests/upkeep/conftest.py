"""Projects whose baselines are written directly, since most of these tests launch no rank."""

import json

import pytest

from support import Project

PROFILES = ("cpu-gloo", "cpu-gloo-abacus-2core")


class StoredProject(Project):
    def benchmarks(self, file, *names):
        """A test file that needs no torch, and a baseline for each of its tests."""
        self.write(file, "".join(f"def {name}(recbench): ...\n" for name in names))
        return self.store(file, dict.fromkeys(names, 1))

    def store(self, file, values):
        for profile, metric in zip(PROFILES, ("collective_calls", "qps"), strict=True):
            entries = {key: {"metrics": {metric: {"value": v}}} for key, v in values.items()}
            document = json.dumps({"format": 1, "benchmarks": entries}, indent=1)
            self.write(f"baselines/{profile}/{file.removesuffix('.py')}.json", document)
        return self

    def stored(self):
        return {
            str(path.relative_to(self.path)): path.read_bytes()
            for path in self.path.glob("baselines/**/*.json*")
        }

    def keys(self, file):
        """Those that every profile has for this test file."""
        paths = [self.path / "baselines" / each / file.replace(".py", ".json") for each in PROFILES]
        first, second = (
            sorted(json.loads(path.read_text())["benchmarks"]) if path.exists() else []
            for path in paths
        )
        assert first == second
        return first


@pytest.fixture
def project(tmp_path):
    project = StoredProject(tmp_path / "project")
    project.write("pytest.ini", "[pytest]\naddopts = -pno:benchmark -pno:pytest_cov -pno:randomly")
    return project
