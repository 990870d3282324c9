"""A model that cannot be fetched, or does not fit, gets one line with the remedy."""

import collections
import functools
import hashlib
import http.server
import itertools
import json
import re
import socket
import threading
from types import SimpleNamespace

import huggingface_hub
import peft
import pytest
import torch

import harness
import tiny
from batchgen import BatchgenError
from batchgen.models.decoder import Decoder
from batchgen.models.loader import files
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


@pytest.fixture
def busy_hub(monkeypatch, tmp_path):
    """Serves each folder that is put in it, and takes a push after every file that it sends."""
    folders, pushes = {}, collections.Counter()

    class BusyHub(Hub):
        def do_HEAD(self):
            found = re.fullmatch(r"/a/(\w+)/resolve/(\w+)/(.+)", self.path)
            name, revision, file = found.groups() if found else ("model", "main", "none")
            commit = f"{pushes[name]:040}" if revision == "main" else revision
            path = folders[name] / file
            content = path.read_bytes() if path.is_file() else b""
            self.send_response(200 if content else 404)
            self.send_header("X-Repo-Commit", commit)
            self.send_header("X-Error-Code", "" if content else "EntryNotFound")
            self.send_header("ETag", hashlib.sha1(content + commit.encode()).hexdigest())
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            if self.command == "GET" and content:
                pushes[name] += 1
                self.wfile.write(content)

        do_GET = do_HEAD

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), BusyHub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = dict(
            ENDPOINT=endpoint,
            HUGGINGFACE_CO_URL_TEMPLATE=endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            HF_HUB_CACHE=str(tmp_path / "hub"),
            HF_HUB_OFFLINE=False,
            HF_HUB_DISABLE_IMPLICIT_TOKEN=True,
        )
        for name, value in settings.items():
            monkeypatch.setattr(files.constants, name, value)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)
        yield folders
        server.shutdown()


@pytest.mark.parametrize("own_decoder", [True, False])
def test_a_push_during_loading_mixes_no_commits(run, busy_hub, checkpoint, tmp_path, own_decoder):
    activation = "silu" if own_decoder else "mish"
    busy_hub["model"] = tiny.copy(checkpoint(), tmp_path, hidden_act=activation)
    flags = ["--model", "a/model", "-o", tmp_path / "out.jsonl"]
    if own_decoder:
        busy_hub["tokenizer"], busy_hub["lora"] = checkpoint(), tmp_path / "lora"
        config = peft.LoraConfig(target_modules=["q_proj"])
        peft.get_peft_model(tiny.model("qwen3"), config).save_pretrained(busy_hub["lora"])
        flags += ["--tokenizer", "a/tokenizer", "--lora", "a/lora"]
    status, _, err = run(['"abc"'], *flags)
    assert status == 0, err
    settings = json.loads((tmp_path / "out.jsonl.manifest").read_text())["settings"]
    for name in busy_hub:
        commits = [path.name for path in tmp_path.glob(f"hub/models--a--{name}/snapshots/*")]
        assert commits == [settings[f"--{name}'s revision"]] == ["0" * 40]


def too_much(device):
    return lambda *arguments: torch.empty(2**50, dtype=torch.uint8, device=device)


@pytest.mark.parametrize("where", ["cpu", harness.ON_GPU])
def test_out_of_memory(cli, checkpoint, monkeypatch, where):
    whose = "the host" if where == "cpu" else "cuda:0"
    flags = ("--device", where, "--kv-cache-tokens", 256)
    monkeypatch.setattr(Decoder, "forward", too_much(where))
    assert f"{whose} ran out of memory during a step: lower" in last_line(cli, checkpoint(), *flags)
    monkeypatch.setattr("batchgen.models.loader.decoder_loader.Weights.table", too_much(where))
    assert f"free memory of {whose}: free some" in last_line(cli, checkpoint(), *flags)


def test_loading_stops_before_the_system_would_kill_it(cli, checkpoint, monkeypatch):
    sizes = (SimpleNamespace(rss=2**30 * layers) for layers in itertools.count())
    monkeypatch.setattr(host_memory.psutil.Process, "memory_info", lambda self: next(sizes))
    monkeypatch.setattr(host_memory.psutil, "swap_memory", lambda: SimpleNamespace(free=0))
    monkeypatch.setattr(host_memory, "room", lambda: 2**29)
    assert "free memory of the host" in last_line(cli, checkpoint("gemma4"))
