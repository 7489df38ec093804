"""One recording and one bad change, on a fake clock, which all tests of reports look at."""

import pytest

from support import Project

ODD = "<img src=x onerror=alert(1)></script>|`a``*b*_[c](d) @e &amp; \\| 表"

TESTS = f"""
import torch._dynamo  # or each rank would, at its first custom operator
import fake_clock
from fake_clock import tick

pytestmark = perf_benchmark(warmup=0, steps=20, samples=100, window=5)
WORSE = setting("WORSE", 0)

def prepare(ms):
    fake_clock._now[0] += round(ms * 1e6)

@torch.library.custom_op("shop::lookup", mutates_args=())
def lookup(ids: torch.Tensor) -> torch.Tensor:
    tick(4)
    return ids.clone()

def forward(data):
    return data.repeat(1 + 3 * WORSE)

def test_same():
    tick(10)

def test_function():
    prepare(1 + 30 * WORSE)
    tick(9)

def test_operator():
    for _ in range(1 + 2 * WORSE):
        lookup(torch.ones(2))

def test_straggler(multi_gpu):
    prepare(1 + 20 * WORSE * multi_gpu.rank)
    tick(9)

def test_copy(recbench):
    recbench(lambda data: (tick(10), forward(data)), torch.ones(2**20))

def test_ratio(recbench):
    variants = dict(plain=lambda: tick(10), hashed=lambda: (tick(10), prepare(1 + 29 * WORSE)))
    recbench.compare(variants, max_ratio=1.25)

def test_odd(recbench):
    odd = lambda: fake_clock._now.__setitem__(0, fake_clock._now[0] + (1 + 4 * WORSE) * 10**7)
    odd.__code__ = odd.__code__.replace(co_name="<b>f</b>")
    if sys.version_info >= (3, 11):
        odd.__code__ = odd.__code__.replace(co_qualname="<b>f</b>")
    recbench(odd, name={ODD!r})
    recbench.record({ODD!r}, 0.5)

def test_skipped():
    pytest.skip({ODD!r})
"""


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("reports") / "project", explains=True).tests(TESTS)
    project.odd = ODD
    project.good = project.record(launches=3).succeeded()
    exports = ["pytest-benchmark", "bencher", "github-action-benchmark"]
    exports.append("github-action-benchmark-bigger")
    project.bad = project.run(
        "--recbench-markdown=out/report.md",
        "--recbench-html=out/report.html",
        *(f"--recbench-export={kind}=out/{kind}.json" for kind in exports),
        "--color=no",
        WORSE=1,
        COLUMNS=80,
    )
    project.out = project.path / "out"
    return project
