"""A model that cannot be fetched, or does not fit, gets one line with the remedy."""

import functools
import http.server
import itertools
import socket
import threading
from types import SimpleNamespace

import pytest
import torch

import harness
from batchgen import BatchgenError
from batchgen.models import files
from batchgen.models.decoder import Decoder
from batchgen.platforms import host_memory

ANSWERS = {  # what the hub sends for each of these models
    "gated": (401, "GatedRepo"),
    "misspelt": (404, "RepoNotFound"),
    "private": (401, None),
    "forbidden": (403, None),
    "old": (404, "RevisionNotFound"),
    "empty": (404, "EntryNotFound"),
    "down": (503, None),
}


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        status, code = ANSWERS[self.path.split("/")[2]]
        self.send_response(status)
        if code:
            self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def use_hub(monkeypatch, tmp_path):
    def at(port):
        options = dict(endpoint=f"http://127.0.0.1:{port}", cache_dir=tmp_path, token=False)
        download = functools.partial(files.hf_hub_download, **options)
        monkeypatch.setattr(files, "hf_hub_download", download)
        monkeypatch.setattr(files.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # The client retries.

    return at


@pytest.fixture
def hub(use_hub):
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        use_hub(server.server_port)
        yield
        server.shutdown()


def last_line(cli, model, *flags):
    status, out, err = cli("run", "--model", model, "--prompt", "a", "--device", "cpu", *flags)
    assert (status, out) == (1, "") and "Traceback" not in err
    return err.splitlines()[-1]


@pytest.mark.parametrize(
    ("model", "remedy"),
    [
        ("a/gated", "accept its licence"),
        ("a/misspelt", "check the spelling"),
        ("a/private", "set HF_TOKEN"),
        ("a/forbidden", "set HF_TOKEN"),
        ("a/old", "check --revision"),
        ("a/empty", "cannot find config.json"),
        ("a/down", "check the network"),
        ("my model", "neither a folder nor a hub name"),
    ],
)
def test_the_hub_s_answers(cli, hub, model, remedy):
    assert remedy in last_line(cli, model)


def test_a_hub_failure_is_not_taken_for_a_missing_file(hub):
    assert files.ModelFiles("a/empty").find("generation_config.json") is None
    with pytest.raises(BatchgenError, match="503"):
        files.ModelFiles("a/down").find("generation_config.json")


def test_no_network(cli, use_hub):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        use_hub(deaf.getsockname()[1])
        assert "HF_HUB_OFFLINE=1" in last_line(cli, "a/b")


def test_offline(cli, monkeypatch):
    monkeypatch.setattr(files.constants, "HF_HUB_OFFLINE", True)
    assert "hf download a/b" in last_line(cli, "a/b")


def too_much(device):
    return lambda *arguments: torch.empty(2**50, dtype=torch.uint8, device=device)


@pytest.mark.parametrize("where", ["cpu", harness.ON_GPU])
def test_out_of_memory(cli, checkpoint, monkeypatch, where):
    whose = "the host" if where == "cpu" else "cuda:0"
    flags = ("--device", where, "--kv-cache-tokens", 256)
    monkeypatch.setattr(Decoder, "hidden", too_much(where))
    assert f"{whose} ran out of memory during a step: lower" in last_line(cli, checkpoint(), *flags)
    monkeypatch.setattr("batchgen.models.weights.Weights.table", too_much(where))
    assert f"free memory of {whose}: free some" in last_line(cli, checkpoint(), *flags)


def test_loading_stops_before_the_system_would_kill_it(cli, checkpoint, monkeypatch):
    sizes = (SimpleNamespace(rss=2**30 * layers) for layers in itertools.count())
    monkeypatch.setattr(host_memory.psutil.Process, "memory_info", lambda self: next(sizes))
    monkeypatch.setattr(host_memory.psutil, "swap_memory", lambda: SimpleNamespace(free=0))
    monkeypatch.setattr(host_memory, "room", lambda: 2**29)
    assert "free memory of the host" in last_line(cli, checkpoint("gemma4"))
