"""The recorder, between a window and an engine that answers at once."""

import contextlib

import pytest

from batchgen.formats.writers.formats import PLAIN
from batchgen.job.reader import InputLine
from batchgen.job.recorder import Recorder
from batchgen.job.resume.files import JobFiles
from batchgen.job.resume.journal import Journal
from batchgen.job.resume.progress import Counts, ProgressWriter
from batchgen.protocol.request import Request
from stub_jobs import Echo


@pytest.fixture
def recording(tmp_path):
    """recording(requests) opens the job's journal, and gives a recorder that has their lines."""
    files = JobFiles(tmp_path / "out")

    @contextlib.contextmanager
    def open_run(requests):
        journal = Journal(files.journal, files.output)
        journal.load()
        files.progress.unlink(missing_ok=True)
        with contextlib.closing(ProgressWriter(files, Counts(), "model", PLAIN)) as progress:
            recorder = Recorder(Echo(), journal, progress)
            for request in requests:
                recorder.add(InputLine(request, {}, []))
            yield recorder
        journal.close(keep_empty=True)

    return open_run


def answers(recorder, requests):
    recorder.submit(dict(enumerate(requests)))
    return {number: result.outputs[0].text for number, result in recorder.poll().items()}


def test_large_stored_results_are_recalled_a_few_at_a_time(recording):
    requests = [Request(number, "x" * 2**20) for number in range(3)]
    with recording(requests) as recorder:
        assert recorder.room() == 256
        first = answers(recorder, requests)
    with recording(requests) as recorder:
        assert 1 <= recorder.room() <= 8
        assert answers(recorder, requests) == first and len(first) == 3


def test_an_aborted_request_gets_no_stored_result(recording):
    requests = [Request(0, "a"), Request(1, "b")]
    with recording(requests) as recorder:
        answers(recorder, requests)
    with recording(requests) as recorder:
        recorder._engine.abort = lambda numbers: None
        recorder.submit(dict(enumerate(requests)))
        recorder.abort({0})
        assert list(recorder.poll()) == [1]
