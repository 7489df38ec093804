"""One rank goes wrong, in real processes."""

import pytest

TESTS = """
import ctypes, subprocess

def go_wrong(how):
    if how == "raise":
        raise ValueError("the real cause")
    if how == "sys_exit":
        sys.exit(3)
    if how == "exit":
        os._exit(0)
    if how == "segfault":
        print("last words", flush=True)
        ctypes.string_at(0)
    if how == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "skip":
        pytest.skip("only this rank")

@pytest.fixture
def tidy(multi_gpu, request):
    yield
    Path(f"tidied-{request.node.name}-{multi_gpu.rank}").touch()

@pytest.mark.parametrize("how", ["raise", "sys_exit", "exit", "segfault", "kill", "skip"])
def test_peer_in_a_collective(multi_gpu, tidy, how):
    if multi_gpu.rank == 1:
        go_wrong(how)
    dist.all_reduce(torch.ones(1))

@pytest.mark.parametrize("how", ["raise", "kill"])
def test_while_timing(recbench, multi_gpu, how):
    calls = iter(range(10**9))
    recbench(lambda: next(calls) == 30 and multi_gpu.rank and go_wrong(how))

def test_peer_is_deaf(multi_gpu):
    if multi_gpu.rank == 1:
        go_wrong("raise")
    time.sleep(600)

def test_failure_outranks_skip(multi_gpu):
    if multi_gpu.rank == 0:
        go_wrong("skip")
    time.sleep(0.3)
    go_wrong("raise")

def sleep_for_ever():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    subprocess.Popen(["sleep", "600"], start_new_session=True)
    time.sleep(600)

@pytest.mark.multi_gpu(timeout=2)
def test_hang_in_body(multi_gpu):
    if multi_gpu.rank == 1:
        sleep_for_ever()
    dist.barrier()

@pytest.fixture
def endless_teardown():
    yield
    sleep_for_ever()

@pytest.mark.multi_gpu(timeout=2)
def test_hang_in_teardown(endless_teardown):
    pass

@pytest.fixture
def barrier_in_teardown():
    yield
    dist.barrier()

def test_teardown_waits_for_a_peer_in_the_body(multi_gpu, barrier_in_teardown):
    if multi_gpu.rank == 1:
        go_wrong("raise")
    dist.recv(torch.ones(1), 1)

def test_different_names(recbench, multi_gpu):
    recbench(int, name=f"mine-{multi_gpu.rank}")

def test_different_numbers(recbench, multi_gpu):
    for number in range(multi_gpu.rank + 1):
        recbench(int, name=f"n{number}", warmup=0, steps=1)

def test_different_steps(recbench, multi_gpu):
    recbench(int, steps=multi_gpu.rank + 1)

def test_one_measures_and_one_waits(recbench, multi_gpu):
    if multi_gpu.rank == 0:
        recbench(int)
    dist.barrier()

def test_extra_collective(multi_gpu):
    if multi_gpu.rank == 1:
        dist.all_reduce(torch.ones(1))

def test_slow_peer_is_no_fault(recbench, multi_gpu):
    time.sleep(5.5 * multi_gpu.rank)
    recbench(int, warmup=0, steps=1)

def test_fork_server_killed(multi_gpu):
    multi_gpu.barrier()
    if multi_gpu.rank == 0:
        os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(600)

def test_next(recbench):
    recbench(int, warmup=0, steps=1)
"""
# Far below the default timeout of 300 s, far above the noise. benchmarks/soak.py holds the 5 s.
PROMPT_SECONDS = 20


@pytest.fixture(scope="module")
def project(new_project):
    return new_project().tests(TESTS)


@pytest.fixture(scope="module")
def run(project):
    return project.run()


@pytest.mark.parametrize(
    ("test", "outcome", "phrases"),
    [
        (
            "test_peer_in_a_collective[raise]",
            "failed",
            ["[rank 1] ValueError: the real", "go_wrong"],
        ),
        ("test_peer_in_a_collective[sys_exit]", "failed", ["[rank 1] SystemExit: 3"]),
        ("test_peer_in_a_collective[exit]", "failed", ["rank 1 exited with status 0"]),
        ("test_peer_in_a_collective[segfault]", "failed", ["rank 1 was killed by", "in go_wrong"]),
        ("test_peer_in_a_collective[kill]", "failed", ["rank 1 was killed by signal SIGKILL"]),
        ("test_peer_in_a_collective[skip]", "skipped", ["only this rank"]),
        ("test_while_timing[raise]", "failed", ["[rank 1] ValueError: the real cause"]),
        ("test_while_timing[kill]", "failed", ["rank 1 was killed by signal SIGKILL"]),
        ("test_peer_is_deaf", "failed", ["[rank 1] ValueError: the real cause"]),
        ("test_failure_outranks_skip", "failed", ["[rank 1] ValueError: the real cause"]),
        ("test_teardown_waits_for_a_peer_in_the_body", "failed", ["[rank 1] ValueError"]),
        ("test_different_names", "failed", ["The ranks disagree", "'mine-0'", "'mine-1'"]),
        ("test_different_numbers", "failed", ["The ranks disagree", "rank 1 waits", "'n1'"]),
        ("test_different_steps", "failed", ["The ranks disagree", "steps=1", "steps=2"]),
        ("test_one_measures_and_one_waits", "failed", ["disagree", "rank 1 waits in a collective"]),
        ("test_fork_server_killed", "failed", ["the process that supervises a rank was killed"]),
    ],
)
def test_the_first_cause_is_reported_promptly(run, test, outcome, phrases):
    case = run.check(test, outcome, *phrases)
    assert "by peer" not in case.text
    assert case.seconds < PROMPT_SECONDS


def test_a_collective_that_no_peer_joins_says_so(run):
    run.check("test_extra_collective", "failed", "[rank 1]", "rank 0 has finished the test")


def test_a_timeout_shows_every_ranks_stack(run):
    body = run.check("test_hang_in_body", "failed", "within 2 s", "Stack of rank 0", "in barrier")
    assert "in sleep_for_ever" in body.text.partition("Stack of rank 1")[2]
    assert "pluggy" not in body.text
    teardown = run.check("test_hang_in_teardown", "failed", "rank 0 is in teardown")
    assert teardown.text.count("in endless_teardown") >= 2


def test_a_crashed_ranks_output_is_kept(run):
    assert "last words\n" in run.output.partition("Captured stdout (rank 1) call")[2]


def test_surviving_ranks_tear_their_fixtures_down(project, run):
    for how in ("raise", "kill"):
        assert (project.path / f"tidied-test_peer_in_a_collective[{how}]-0").exists()


def test_long_work_shows_progress_and_is_no_fault(run):
    run.check("test_slow_peer_is_no_fault", "passed")
    assert "recbench: test_it.py::test_slow_peer_is_no_fault: launch 1" in run.output


def test_the_next_test_runs_and_nothing_stays_behind(project, run):
    run.check("test_next", "passed")
    assert run.benchmark("test_next")["start"] == "spawn"
    assert project.processes() == []
