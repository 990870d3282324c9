"""The driver, on a virtual clock and with no Ray."""

import logging
import pickle
import random
import subprocess
import sys
import time
from collections import Counter
from unittest import mock

import pytest

from batchgen.cluster.backlog import Backlog
from batchgen.cluster.driver import Cluster
from batchgen.cluster.placement import Node, Place, Workers, options_at, place_for
from batchgen.cluster.protocol import Lost, WorkerReport
from batchgen.cluster.worker import Worker
from batchgen.job import window
from batchgen.job.executors import LocalExecutor
from batchgen.job.rows import Rows
from batchgen.job.window import Window
from batchgen.protocol.errors import BatchgenError, RequestError
from batchgen.protocol.options import Options
from batchgen.protocol.prompt import Chat
from batchgen.protocol.request import Request
from batchgen.protocol.sampling_params import SamplingParams
from standins import Simulation, description, result_for

LENGTHS = [SamplingParams(max_tokens=tokens) for tokens in range(32, 225)]
DIED = Lost("its process ended")


def requests_of(count, poison=()):
    rng = random.Random(0)
    prompts = ("poison" if i in poison else f"{rng.random()}" for i in range(count))
    return [Request(i, prompt, rng.choice(LENGTHS), line=i + 1) for i, prompt in enumerate(prompts)]


def started(simulation, workers):
    cluster = Cluster(simulation, workers, lambda ready, workers: None)
    cluster.describe({})
    cluster.start()
    return cluster.engine


def run_on(engine, requests, on_poll=lambda: None, engines=64):
    blocks = Window(engine, SamplingParams(), engines).run(requests, on_poll)
    return (pair for block in blocks for pair in block)


def simulate(simulation, workers, requests):
    """The results, and the seconds that they took."""
    cluster = started(simulation, workers)
    began = simulation.now()
    pairs = list(run_on(cluster, requests))
    assert [request for request, _ in pairs] == list(filter(None, requests))
    assert cluster.stats.done == len(pairs)
    return [result for _, result in pairs], simulation.now() - began


def work_seconds(requests):
    return sum(request.params.max_tokens for request in requests) * 0.02


def dying(ranks, at):
    """Each of `ranks` dies at these of its exchanges."""
    calls = Counter()

    def fault(rank, method, *arguments):
        calls[rank] += method == "exchange"
        return DIED if method == "exchange" and rank in ranks and calls[rank] in at else None

    return fault


@pytest.mark.slow
def test_64_workers_are_kept_busy():
    requests = requests_of(40_000)
    results, seconds = simulate(Simulation(slots=16, cost=1e-4), 64, requests)
    assert results == list(map(result_for, requests))
    assert work_seconds(requests) / (64 * 16 * seconds) > 0.9


def test_a_slow_worker_takes_less_even_when_few_requests_fit():
    simulation = Simulation(slots=256, room=8, step_seconds=lambda rank: 0.02 if rank else 0.08)
    requests = requests_of(6000)
    _, seconds = simulate(simulation, 4, requests)
    assert work_seconds(requests) / (3.25 * 8 * seconds) > 0.95


def test_a_small_job_is_spread_over_all_workers():
    simulation = Simulation(slots=1024)
    simulate(simulation, 8, requests_of(80))
    assert [len(batch) for _, batch in simulation.batches if batch] == [10] * 8


@pytest.mark.parametrize(
    "dressed",
    [str, lambda text: tuple(text.encode()), lambda text: Chat([{"role": "u", "content": text}])],
    ids=["text", "tokens", "chat"],
)
def test_a_document_and_its_questions_go_to_one_worker(dressed):
    rng = random.Random(0)
    documents = ["instructions " * 20 + f"{rng.getrandbits(800):x}" for _ in range(200)]
    requests = [
        Request(i, dressed(f"{documents[i % 200]} question {i}"), rng.choice(LENGTHS))
        for i in range(2000)
    ]
    simulation = Simulation(slots=32)
    simulate(simulation, 4, requests)
    seen = {(rank, request.id % 200) for rank, batch in simulation.batches for request in batch}
    assert len(seen) <= 205  # Dealt in turn, each would go to nearly all four.


def test_adapters_do_not_share_a_group():
    backlog = Backlog()
    for number in range(6):
        backlog.add(number, Request(number, "a" * 200, SamplingParams(lora="xy"[number % 2])))
    assert [backlog.take(1, 5), backlog.take(9, 9), backlog.take(1, 1)] == [
        [0, 2, 4],
        [1, 3, 5],
        [],
    ]


def test_reading_waits_for_the_oldest_request(monkeypatch):
    monkeypatch.setattr(window, "WINDOW_BYTES", 100 * 2048)
    source = iter([Request(-1, "slow", SamplingParams(max_tokens=20_000)), *requests_of(1000)])
    results = run_on(started(Simulation(), 2), source, engines=2)
    assert next(results)[1].id == -1
    assert len(list(source)) >= 800


def test_a_slow_pipe_and_the_users_data():
    requests, simulation = requests_of(50), Simulation()
    requests[1] = Request(1, "a", LENGTHS[0], metadata={"answer": 42})
    piped = (item for request in requests for item in (None, request))
    cluster = started(simulation, 2)
    pairs = list(run_on(cluster, piped))
    assert pairs == [(request, result_for(request)) for request in requests]
    sent = [request for _, batch in simulation.batches for request in batch]
    assert sorted(request.id for request in sent) == list(range(50)) and cluster.stats.done == 50
    assert not any(request.metadata for request in sent)
    assert cluster.stats.output_tokens == sum(request.params.max_tokens for request in sent)


@pytest.mark.parametrize("workers", [1, 3])
def test_deaths_that_are_no_requests_fault(workers):
    simulation, requests = Simulation(), requests_of(500)
    simulation.fault = dying(range(workers), at=(5, 9, 10, 200))
    assert simulate(simulation, workers, requests)[0] == list(map(result_for, requests))
    assert simulation.kills >= 3 * workers


@pytest.mark.parametrize(
    ("workers", "count", "poison"),
    [(1, 1, {0}), (1, 300, {7}), (2, 300, {7, 8, 299}), (8, 3000, {1500}), (2, 5, set(range(5)))],
)
def test_only_the_request_that_kills_fails(workers, count, poison):
    simulation = Simulation(slots=64)
    results, _ = simulate(simulation, workers, requests_of(count, poison))
    failed = {
        result.id: (result.error.code, result.error.line) for result in results if result.error
    }
    assert failed == {i: ("worker_died", i + 1) for i in poison}
    assert simulation.kills <= 6 * len(poison)


@pytest.mark.parametrize("hang", ["frozen process", "stuck device", "none"])
def test_a_worker_that_hangs_is_named(caplog, hang):
    """The stand-in for the user kills it on reading the warning."""
    simulation, killed = Simulation(step_seconds=1 if hang == "none" else 0.02), []
    nothing = WorkerReport(finished={}, counts=Counter(), running=1, is_full=False)

    def fault(rank, method, *arguments):
        if (rank, method) == (1, "exchange") and hang != "none" and not killed:
            return "silence" if hang == "frozen process" else nothing
        return None

    def on_progress():
        if "No progress" in caplog.text and not killed:
            killed.append(simulation.now() - began)
            simulation.die(1)

    simulation.fault = fault
    cluster, began = started(simulation, 2), simulation.now()
    requests = requests_of(100)
    results = [result for _, result in run_on(cluster, requests, on_progress)]
    assert results == [result_for(request) for request in requests]
    if hang == "none":
        assert simulation.now() - began > 600 and not caplog.text
    else:
        assert 300 < killed[0] < 301
        assert caplog.text.count("No progress") == caplog.text.count("from worker 1 (here)") == 1


def test_a_driver_that_was_held_up_blames_no_worker(caplog):
    """As when the reader of its output pauses. The next report is from before the pause."""
    simulation = Simulation()
    nothing = WorkerReport(finished={}, counts=Counter(), running=1, is_full=False)
    cluster, requests = started(simulation, 1), requests_of(4)
    slow_step = iter([nothing] * 2)
    simulation.fault = lambda rank, method, batch, _: None if batch else next(slow_step, None)
    pauses = iter([400])
    run = run_on(cluster, requests, lambda: simulation.pause(next(pauses, 0)))
    assert len(list(run)) == len(requests) and not caplog.text


def test_a_fault_that_hits_every_request_stops_the_job():
    simulation = Simulation()
    simulation.fault = lambda rank, method, *arguments: DIED if method == "exchange" else None
    with pytest.raises(BatchgenError, match="every request kills"):
        simulate(simulation, 4, requests_of(1000))
    assert simulation.kills < 200


def test_logprobs_count_before_they_arrive():
    source = iter([Request(i, "a" * 4000, LENGTHS[0]) for i in range(1000)])
    next(Window(started(Simulation(), 2), SamplingParams(prompt_logprobs=5), width=2).run(source))
    assert (
        2**28 // 1_500_000 < 1000 - len(list(source)) < 2**28 // 500_000
    )  # Each takes about 1 MB.


def test_aborted_requests_get_no_result_wherever_they_are():
    simulation = Simulation(slots=4)
    cluster, results = started(simulation, 2), {}
    cluster.submit(dict(enumerate(requests_of(100))))
    assert cluster.poll() == {}
    cluster.abort(set(range(0, 100, 2)))  # Some are on workers, and the rest with the driver.
    while len(results) < 50:
        results |= cluster.poll()
    assert sorted(results) == list(range(1, 100, 2)) and cluster.poll() == {}


def test_a_faulty_device_makes_no_request_poison():
    simulation, requests = Simulation(), requests_of(60)
    simulation.LOADING_SECONDS = 0
    simulation.fault = dying({0}, at=range(10**6))
    assert simulate(simulation, 2, requests)[0] == list(map(result_for, requests))


@pytest.mark.parametrize(
    ("method", "answer", "message"),
    [
        ("describe", description("another"), "unlike worker 0 .* device is 'another' here"),
        ("start", BatchgenError("the weights do not fit"), r"worker 1 \(here\): the weights do"),
        ("start", DIED, "worker 1 .* died 3 times"),
        ("locate", "silence", "no room for 1 of 2 workers"),
    ],
)
def test_a_worker_that_cannot_join(caplog, method, answer, message):
    def fault(rank, called, *arguments):
        return answer if (rank, called) == (1, method) else None

    simulation = Simulation()
    simulation.fault = fault
    with pytest.raises(BatchgenError, match=message):
        started(simulation, 2)

    # As a replacement, it is done without.
    simulation, requests, death = Simulation(), requests_of(2000), dying({1}, at=[3])
    cluster = started(simulation, 2)
    simulation.fault = lambda *call: fault(*call) or death(*call)
    pairs = list(run_on(cluster, requests))
    assert pairs == [(request, result_for(request)) for request in requests]
    assert Counter(rank for rank, _ in simulation.batches)[1] == 2
    assert answer == "silence" or "Going on with 1 of the workers" in caplog.text


@pytest.mark.parametrize(
    ("answer", "message"),
    [(DIED, "died 3 times"), ("silence", "no room"), (BatchgenError("no memory"), "no memory")],
)
def test_the_job_stops_when_no_worker_is_left(answer, message):
    simulation = Simulation()
    cluster = started(simulation, 2)
    simulation.fault = lambda rank, method, *_: (
        DIED if method == "exchange" and answer == "silence" else answer
    )
    with pytest.raises(BatchgenError, match=message):
        list(run_on(cluster, requests_of(50)))


def test_workers_of_another_version():
    simulation = Simulation()
    simulation.fault = lambda _, method, *rest: description(version="99") if rest else None
    with pytest.raises(BatchgenError, match="the workers have batchgen 99"):
        started(simulation, 2)


@pytest.fixture
def worker(checkpoint):
    log = logging.getLogger("batchgen")
    options = Options(model=str(checkpoint()), device="cpu", max_num_seqs=4)
    engine, level = LocalExecutor(options, SamplingParams(temperature=1), Rows()), log.level
    with mock.patch.object(log, "handlers", []):
        made = Worker(lambda: engine)
        made.call("describe", {})
        assert any("Model: " in message for _, message in made.call("start").log)
        yield made, engine
    log.setLevel(level)


def test_a_worker_runs_on_between_calls(worker):
    worker, engine = worker
    requests = [Request(i, "ab" * (i + 1), SamplingParams(max_tokens=3)) for i in range(12)]
    requests.append(Request(12, RequestError("it is null", "empty_prompt")))
    expected = [result for _, result in run_on(engine.engine, requests)]
    with mock.patch("batchgen.cluster.worker.REPORT_SECONDS", 0):
        first = worker.call("exchange", pickle.loads(pickle.dumps(dict(enumerate(requests))))).value
    while worker._loop._unfinished:
        time.sleep(0.01)
    second = pickle.loads(pickle.dumps(worker.call("exchange", {}))).value
    assert first.finished | second.finished == dict(enumerate(expected))
    assert expected[-1].error.code == "empty_prompt"
    made = sum(result.usage.completion_tokens for result in expected[:-1])
    assert (first.counts + second.counts)["output_tokens"] == made


def test_a_worker_drops_what_is_aborted(worker):
    worker, executor = worker
    endless = Request(0, "a", SamplingParams(max_tokens=900, ignore_eos=True))
    with mock.patch("batchgen.cluster.worker.REPORT_SECONDS", 0):
        worker.call("exchange", {0: endless})
    with mock.patch("batchgen.cluster.worker.REPORT_SECONDS", 60):
        report = worker.call("exchange", {1: Request(1, "b", SamplingParams(max_tokens=2))}, {0})
    assert list(report.value.finished) == [1] and executor.sequences() == (0, 0)


@pytest.mark.parametrize("error", [RuntimeError("illegal access"), BatchgenError("no memory")])
def test_a_workers_engine_fails(worker, error):
    worker, engine = worker
    with (
        mock.patch.object(engine.engine.core, "step", side_effect=error),
        mock.patch("batchgen.cluster.worker.REPORT_SECONDS", 60),
    ):
        value = worker.call("exchange", {0: Request(0, "a")}).value
    is_expected = isinstance(error, BatchgenError)
    assert value == (error if is_expected else Lost("RuntimeError: illegal access"))


@pytest.mark.parametrize(
    ("count", "device", "nodes", "expected"),
    [
        (8, "auto", [(4, 0), (2, 8)], Place(0, 1)),
        (3, "cpu", [(16, 8)], Place(5, 0, neighbours=3)),
        (3, "auto", [(8, 0), (8, 0), (0, 0)], Place(4, 0, neighbours=2)),
        (3, "auto", [(16, 2)], "its own GPU, but this machine has 2"),
        (2, "cuda", [(16, 0)], "its own GPU, but this machine has 0"),
        (3, "cpu", [(2, 0)], "its own core, but this machine has 2"),
    ],
)
def test_placement(count, device, nodes, expected):
    nodes = [Node(*node) for node in nodes]
    if isinstance(expected, Place):
        assert place_for(Workers(count), device, nodes) == expected
    else:
        with pytest.raises(BatchgenError, match=expected):
            place_for(Workers(count), device, nodes)


def test_a_workers_ranks_are_on_one_machine():
    nodes = [Node(8, 3), Node(8, 3)]
    assert place_for(Workers(2), "auto", nodes, ranks=2) == Place(cores=0, gpus=2)
    with pytest.raises(BatchgenError, match=r"its own 2 GPUs on one machine .* has room for 2"):
        place_for(Workers(3), "auto", nodes, ranks=2)


def test_a_workers_options_hold_in_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tuned").mkdir()
    (tmp_path / "chat").write_text("{{ messages }}")
    given = Options(model="hub/name", lora={"": "tuned"}, chat_template="chat", draft_model="tuned")
    assert options_at(Place(4, 0, neighbours=2), given) == Options(
        model="hub/name",
        lora={"": str(tmp_path / "tuned")},
        chat_template="{{ messages }}",
        draft_model=str(tmp_path / "tuned"),
        device="cpu",
        gpu_memory_utilization=0.45,
    )


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["-dp", 2], 1, "pip install 'batchgen[ray]'"),
        (["-dp", 2, "--device", "cuda:1"], 2, "CUDA_VISIBLE_DEVICES"),
        (["--ray-address", "ray://head:10001"], 2, "HOST:PORT"),
        (["--ray-address", ""], 2, "HOST:PORT"),
        (["-dp", 0], 2, "--data-parallel-size"),
        (["-dp", 1], 0, "Done"),
    ],
)
def test_without_ray(run, monkeypatch, flags, status, message):
    monkeypatch.setitem(sys.modules, "ray", None)
    found, _, err = run(['"a"'], *flags)
    assert found == status and message in err


def test_the_command_line_imports_no_ray():
    code = "import sys, batchgen.cli.app; sys.exit('ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
