"""Under torchrun: keeps the workers' pytest sessions in step, test by test and at the exit."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

import pytest
from _pytest.junitxml import xml_key

from pytest_recbench.errors import RecbenchError
from pytest_recbench.hooks.conclusion import Conclusion, Ending
from pytest_recbench.hooks.course import Course
from pytest_recbench.hooks.marker import Spec, lists_world_sizes, marker_arguments
from pytest_recbench.hooks.options import SETTINGS
from pytest_recbench.hooks.reporter import JOB_FOLLOWER
from pytest_recbench.hooks.supervisor import Supervisor, start_crew
from pytest_recbench.launch.crew import LocalCrew
from pytest_recbench.launch.job import Job, JobCrew, agent_has_store, introduce, join, serve_leader
from pytest_recbench.launch.launcher import Launcher
from pytest_recbench.launch.link import CLOSED, Message
from pytest_recbench.report.progress import Progress

_BYSTANDER_SECONDS = 30.0
_TICK_SECONDS = 0.25
_PAST_ALL_TESTS = float("inf")


@contextlib.contextmanager
def supervising_in_job(
    session: pytest.Session, specs: Mapping[pytest.Item, Spec], environment: Mapping[str, str]
) -> Iterator[None]:
    config = session.config
    if hasattr(config, "workerinput"):
        refusal = "recbench: under torchrun each worker is a rank, so leave out xdist's -n"
        config.pluginmanager.register(Supervisor(specs, lambda *_: _failure(refusal)))
        yield
        return
    with contextlib.ExitStack() as stack:
        local = None
        if specs:
            local = stack.enter_context(contextlib.closing(start_crew(config, specs, environment)))
        job = _join(session, local)
        if job and local:
            worker = _Worker(config, specs, job, local)
            config.pluginmanager.register(worker, "recbench-job")
            config.pluginmanager.register(Supervisor(specs, worker.conclude), "recbench-supervisor")
        yield


def _join(session: pytest.Session, local: LocalCrew | None) -> Job | None:
    """None where no worker has a test for us: such a job is none of our business."""
    if local is None and not agent_has_store():
        return None  # hosting one could get in the way of the job's own process group
    tests = [item.nodeid for item in session.items]
    timeout = session.config.stash[SETTINGS].timeout

    def needs_us(introductions: list[dict[str, Any]]) -> bool:
        if not any(each["crew"] for each in introductions):
            return False
        _check_same_tests([each["tests"] for each in introductions])
        return True

    try:
        introduction = {"tests": tests, "crew": local and introduce(local)}
        job = join(introduction, timeout if local else _BYSTANDER_SECONDS, needs_us)
    except RecbenchError as error:
        if local is None:
            return None
        raise pytest.UsageError(f"recbench: {error}") from None
    return job if local else None


def _check_same_tests(collected: list[list[str]]) -> None:
    for rank, tests in enumerate(collected):
        if tests != collected[0]:
            differences = [
                f"only worker {owner} has {', '.join(sorted(extra)[:5])}"
                for owner, extra in (
                    (0, set(collected[0]) - set(tests)),
                    (rank, set(tests) - set(collected[0])),
                )
                if extra
            ]
            detail = (
                "; ".join(differences) or "the order differs, so give a shuffling plugin a seed"
            )
            raise pytest.UsageError(
                f"recbench: workers 0 and {rank} of this torchrun job collected different tests: "
                f"{detail}"
            )


def _failure(text: str) -> Conclusion:
    return Conclusion(Ending("failed", "call", text))


class _Worker:
    def __init__(
        self, config: pytest.Config, specs: Mapping[pytest.Item, Spec], job: Job, local: LocalCrew
    ) -> None:
        self._config = config
        self._specs = specs
        self._job = job
        self._local = local
        self._numbers = {item: number for number, item in enumerate(specs)}
        self._course = Course(config, specs, Launcher(JobCrew(job, local)))
        self._ahead: dict[int, Message] = {}  # from workers that wait at a later point
        if job.rank:
            config.stash[JOB_FOLLOWER] = True
            if xml_key in config.stash:
                config.pluginmanager.unregister(config.stash[xml_key])
                del config.stash[xml_key]

    def conclude(self, item: pytest.Item, plugin_timeout: float | None) -> Conclusion:
        spec, size = self._specs[item], self._job.size
        asked = spec.world_size if "world_size" in marker_arguments(item) else size
        if asked != size and (lists_world_sizes(item) or not spec.timed):
            reason = f"it needs {asked} ranks, and this torchrun job has {size}"
            return Conclusion(Ending("skipped", "setup", reason))
        number = self._numbers[item]
        if self._job.rank:
            return self._follow(number)
        present = self._gather_at(number, item.nodeid)
        if absent := [rank for rank in self._job.links if rank not in present]:
            conclusion = _failure(_absence(absent))
        else:
            conclusion = self._course.conclude(item, plugin_timeout)
        for rank in present:
            self._job.links[rank].send("conclusion", conclusion=asdict(conclusion))
        return conclusion

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """All workers leave with the worst status among them."""
        links, lost = self._job.links, int(pytest.ExitCode.INTERRUPTED)
        own = int(session.exitstatus)
        if own == lost:  # Ctrl-C must not wait for the others, who see the connection close
            for link in links.values():
                link.close()
        elif self._job.rank:
            links[0].send("end", status=own)
            answer = links[0].receive()
            session.exitstatus = answer["status"] if answer and answer["kind"] == "end" else lost
        else:
            ends = self._gather_at(_PAST_ALL_TESTS, "the end of the session")
            session.exitstatus = max([own, *(end.get("status", lost) for end in ends.values())])
            for link in links.values():
                link.send("end", status=session.exitstatus)
                link.flush()

    def _follow(self, number: int) -> Conclusion:
        leader = self._job.links[0]
        leader.send("at", test=number)
        message = serve_leader(leader, self._local) if leader.is_open else None
        if message is None or message["kind"] == CLOSED:
            return _failure(_absence([0]))
        data = message["conclusion"]
        return Conclusion(**{**data, "ending": data["ending"] and Ending(**data["ending"])})

    def _gather_at(self, number: float, what: str) -> dict[int, Message]:
        """Wait until each worker is at this test or past it, and return those that are at it."""
        progress = Progress(self._config, what)
        present: dict[int, Message] = {}
        for rank, link in self._job.links.items():
            while True:
                message = self._ahead.pop(rank, None) or link.receive(_TICK_SECONDS)
                if message is None:
                    progress.show(f"worker {rank} is still at an earlier test")
                elif message["kind"] in ("at", "end", CLOSED):
                    place = message.get("test", _PAST_ALL_TESTS)
                    if place >= number:
                        break
                    link.send("conclusion", conclusion=asdict(_failure(_absence([0]))))
            (present if place == number else self._ahead)[rank] = message
        return present


def _absence(ranks: list[int]) -> str:
    return (
        f"recbench: worker {', '.join(map(str, ranks))} of the torchrun job did not come to this "
        "test: it skipped the test, stopped early, or died. See its output."
    )
