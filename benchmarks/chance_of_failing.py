"""The chance that a check against a base fails, by the true change. It simulates the launches."""

import math
import random

from pytest_recbench._core.metrics import METRICS
from pytest_recbench._judge.paired import paired_test

CHECKS, LAUNCHES = 2000, 20
SPREADS = {"idle": 0.014, "busy": 0.06}  # of one launch's ratio of p50, as docs/figures.md gives it
CHANGES = (0, 0.02, 0.04, 0.05, 0.06, 0.08, 0.1, 0.15)


def fails(change, spread, tolerance, rng):
    ratios = []
    while len(ratios) < LAUNCHES:
        ratios.append(math.log1p(change) + rng.gauss(0, spread))
        if (test := paired_test(METRICS["latency_p50_ms"], ratios, tolerance)).settled:
            break
    return test.verdict == "regressed"


def main():
    rng = random.Random(0)
    print(f"| tolerance | machine | {' | '.join(f'+{change:.0%}' for change in CHANGES)} |")
    print(f"|{' --- |' * (2 + len(CHANGES))}")
    for tolerance in (0.05, 0.02):
        for machine, spread in SPREADS.items():
            shares = (
                sum(fails(change, spread, tolerance, rng) for _ in range(CHECKS)) / CHECKS
                for change in CHANGES
            )
            print(f"| {tolerance:.0%} | {machine} | {' | '.join(f'{s:.1%}' for s in shares)} |")


if __name__ == "__main__":
    main()
