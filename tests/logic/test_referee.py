"""The decisions of a launch, in orders of events that real processes give only by chance."""

import itertools

import pytest

from pytest_recbench.launch.referee import Referee


@pytest.fixture
def referee():
    commands = []
    referee = Referee(3, timeout=10, now=0, command=commands.append)
    referee.commands = commands
    for phase, rank in itertools.product(("setup", "call"), range(3)):
        referee.hear({"kind": "phase", "rank": rank, "phase": phase})
    return referee


def trouble(rank, text, outcome="failed"):
    fields = {"outcome": outcome, "when": "call", "text": text, "report": None}
    return {"kind": "trouble", "rank": rank, **fields}


EVENTS = [
    trouble(0, "RuntimeError: Connection closed by peer [127.0.0.1]"),
    trouble(1, "not here", "skipped"),
    {"kind": "exited", "rank": 2, "code": -11},
]


@pytest.mark.parametrize("events", list(itertools.permutations(EVENTS)))
def test_the_crash_is_the_culprit_in_any_order(referee, events):
    for event in events:
        referee.hear(event)
    assert (referee.culprit.rank, referee.culprit.kind) == (2, "crashed")


def test_a_crash_that_follows_a_skip_is_not_hidden_by_it(referee):
    referee.hear(trouble(1, "not here", "skipped"))
    referee.hear({"kind": "exited", "rank": 2, "code": -6})
    assert referee.culprit.kind == "crashed"


def test_agreement_answers_in_rank_order_once_all_have_come(referee):
    for rank in (2, 0, 1):
        assert referee.commands == []
        referee.hear({"kind": "agree", "rank": rank, "topic": "t", "value": rank * 10})
    assert referee.commands[0]["message"] == {"kind": "agreed", "values": [0, 10, 20]}


def test_starting_does_not_count_against_the_timeout():
    referee = Referee(1, timeout=10, now=0, command=print)
    referee.advance(60)
    referee.hear({"kind": "phase", "rank": 0, "phase": "setup"})
    referee.advance(69)
    assert not referee.is_over
    referee.advance(70)
    assert referee.culprit.kind == "timeout"


def test_a_slow_teardown_after_a_failure_gets_more_time_than_a_stuck_body(referee):
    referee.hear(trouble(0, "boom"))
    for rank in range(3):
        referee.hear({"kind": "phase", "rank": rank, "phase": "teardown"})
    referee.advance(8)
    assert not referee.is_over
    referee.ranks[2].phase = "call"
    referee.advance(8)
    assert referee.is_over


def test_debuggers_take_turns_and_stop_the_clock(referee):
    for rank in (2, 0):
        referee.hear({"kind": "debugger", "rank": rank})
    referee.advance(1000)
    referee.hear({"kind": "debugged", "rank": 2})
    referee.hear({"kind": "debugged", "rank": 0})
    referee.advance(1005)
    assert [command["ranks"] for command in referee.commands] == [[2], [0]]
    assert not referee.is_over


@pytest.mark.parametrize(("cpu_seconds", "is_deadlock"), [(1.0, True), (2.5, False)])
def test_peers_busy_in_collectives_of_their_own_are_no_deadlock(referee, cpu_seconds, is_deadlock):
    stack = 'Thread 1 (most recent call first):\n  File "distributed_c10d.py", line 1 in barrier'
    referee.hear({"kind": "agree", "rank": 0, "topic": "t", "value": None})
    for seconds, rank in itertools.product((1.0, cpu_seconds), (1, 2)):
        referee.hear({"kind": "peeked", "rank": rank, "stack": stack, "cpu_seconds": seconds})
    assert referee.is_over == is_deadlock
