"""Whole jobs on images, with a tiny model that sees."""

import contextlib
import json
import os
import signal
import socket
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer, LlavaProcessor

import tiny_vision
from batchgen import SamplingParams
from harness import generate, program, start
from hosts import Host, NoNamespace
from image_server import serving
from jobs import before_each_result, stopped_after
from pictures import BLUE, GREEN, RED, pdf, png
from tiny_vision import chat, picture


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tiny_vision.save("idefics3", folder := tmp_path_factory.mktemp("idefics3"))
    return folder


@pytest.fixture
def command(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return ["run", "--model", model, "--device", "cpu", "--max-tokens", 4, "--logprobs", 1]


def write_scans(folder, count):
    folder.mkdir()
    for number in range(count):
        picture(number).save(folder / f"{number:03}.png")
    (folder / "book.pdf").write_bytes(pdf(RED, GREEN, BLUE))
    (folder / "cut.png").write_bytes((folder / "000.png").read_bytes()[:200])
    return ["-i", folder, "--template", "what", "--temperature", 1]


@contextlib.contextmanager
def recorded_ids():
    ids = []
    with before_each_result(lambda result: ids.append(result.id)):
        yield ids


def test_the_same_bytes_after_a_stop_and_across_shards(cli, command, tmp_path):
    command += write_scans(tmp_path / "scans", 6)
    assert cli(*command, "-o", "whole.parquet")[0] == 3
    expected = (tmp_path / "whole.parquet").read_bytes()
    rows = pq.read_table("whole.parquet").to_pylist()
    assert [row["id"] for row in rows if row["error"]] == ["cut.png"]
    assert len({str(row["logprobs"]) for row in rows}) == len(rows) == 10
    assert b"PNG" not in expected and "image" not in rows[0]

    with stopped_after(4):
        assert cli(*command, "-o", "out.parquet", "--max-num-seqs", 2)[0] == 130
    assert cli("status", "out.parquet", "--export", "so-far.csv")[0] == 0
    with recorded_ids() as ids:
        assert cli(*command, "-o", "out.parquet")[0] == 3
    assert len(ids) < 8 and (tmp_path / "out.parquet").read_bytes() == expected

    cli(*command, "-o", "0.parquet", "--shard", "0/2")
    (tmp_path / "scans").rename(tmp_path / "moved")
    (tmp_path / "scans").symlink_to("moved")
    cli(*command, "-o", "1.parquet", "--shard", "1/2", "--max-num-seqs", 1)
    cli("merge", "0.parquet", "1.parquet", "-o", "merged.parquet")
    assert (tmp_path / "merged.parquet").read_bytes() == expected


def test_only_a_changed_image_runs_again(cli, command, tmp_path):
    def logprobs():
        lines = (tmp_path / "out.jsonl").read_bytes().splitlines()
        return [json.loads(line)["outputs"][0]["logprobs"] for line in lines]

    for name, colour in zip("abc", (RED, BLUE, RED), strict=True):
        (tmp_path / f"{name}.png").write_bytes(png(colour))
    (tmp_path / "in.csv").write_text("file\na.png\nb.png\nc.png\n")
    command += ["-i", "in.csv", "--image-field", "file", "--template", "what", "-o", "out.jsonl"]
    assert cli(*command)[0] == 0
    red, blue, same = logprobs()
    assert red == same != blue
    (tmp_path / "c.png").write_bytes(png(BLUE))
    with recorded_ids() as ids:
        assert cli(*command)[0] == 0
    assert ids == [2] and logprobs() == [red, blue, blue]


@pytest.mark.parametrize("name", ["in.jsonl", "in.parquet"])
def test_a_failed_fetch_is_retried_and_no_secret_is_kept(cli, command, tmp_path, monkeypatch, name):
    urls = [f"http://ann:SECRET@{host}.test/a.png?sig=SECRET" for host in ("public", "late")]
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    rows = [{"messages": [{"role": "user", "content": [part]}], "image": None} for part in parts]
    rows.append({"messages": [{"role": "user", "content": [{"type": "image"}]}], "image": urls[0]})
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    pq.write_table(pa.Table.from_pylist(rows), "in.parquet")
    command += ["-i", name, "-o", "out.csv", "--summary", "out.summary"]

    def assert_no_secret(_=None):
        assert not any(b"SECRET" in path.read_bytes() for path in tmp_path.glob("*out.*"))

    with serving(monkeypatch) as server, before_each_result(assert_no_secret):
        status, _, err = cli(*command)
        assert status == 3 and "http://late.test/a.png" in err and "SECRET" not in err
        assert_no_secret()
        server.names["late.test"] = server.names["public.test"]
        server.seen.clear()
        assert cli(*command)[0] == 0
        assert [path for path, _ in server.seen] == ["/a.png?sig=SECRET"]
    assert_no_secret()
    assert (tmp_path / "out.csv").read_text().count("test/a.png?<hidden>") == 3


def test_no_secret_of_a_fixed_conversation_is_kept(cli, command, tmp_path, monkeypatch):
    def job(secret):
        image = {"type": "image_url", "image_url": {"url": f"http://public.test/a.png?{secret}"}}
        chat = [{"role": "user", "content": [image, {"type": "text", "text": "{question}"}]}]
        return cli(*command, "-i", "in.csv", "--messages", json.dumps(chat), "-o", "out.jsonl")

    (tmp_path / "in.csv").write_text("question\nwhat\n")
    with serving(monkeypatch):
        assert job("SECRET")[0] == job("SECRET")[0] == 0
        status, _, err = job("SECRET2")
    assert status == 1 and "--messages" in err and "SECRET" not in err
    assert not any(b"SECRET" in path.read_bytes() for path in tmp_path.glob("*out.*"))


@pytest.mark.slow
def test_an_interrupted_job_does_not_wait_for_its_fetches(command, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/a.png"
        (tmp_path / "in.jsonl").write_text(json.dumps({"prompt": "what", "image": url}))
        flags = ["-i", "in.jsonl", "--chat", "--allowed-media-domains", "127.0.0.1"]
        job = program(*command, *flags, "-o", "out.jsonl")
        silent.settimeout(300)
        with silent.accept()[0]:
            job.send_signal(signal.SIGTERM)
            job.communicate()
        assert job.returncode == 128 + signal.SIGTERM
        silent.setblocking(False)
        with pytest.raises(BlockingIOError):  # It made no second attempt.
            silent.accept()


def test_a_program_sees_a_changed_image(cli, command, tmp_path):
    (tmp_path / "in.csv").write_text("file\na.png\n")
    (tmp_path / "look.py").write_text(
        "async def main(row, llm):\n"
        "    result = await llm.chat([{'role': 'user', 'content': 'a', 'images': [row['file']]}])\n"
        "    return {'logprob': result.outputs[0].cumulative_logprob}\n"
    )
    outputs = []
    for colour in (RED, BLUE, RED):
        (tmp_path / "a.png").write_bytes(png(colour))
        assert cli(*command, "-i", "in.csv", "--program", "look.py", "-o", "out.csv")[0] == 0
        outputs.append((tmp_path / "out.csv").read_bytes())
    assert outputs[0] == outputs[2] != outputs[1]


def test_a_folder_takes_a_fixed_conversation(cli, command, tmp_path):
    (tmp_path / "a.png").write_bytes(png(RED))
    status, out, _ = cli(*command, "-i", "a.png", "--messages", "- {role: user, content: what}")
    assert status == 0 and out == cli(*command, "-i", "a.png", "--template", "what")[1]


def test_text_that_spells_a_placeholder_stays_text(model):
    llm = start(model)
    placeholder = llm.get_tokenizer().convert_tokens_to_ids("<image>")
    plain, spelt = generate(
        llm, [chat(picture(0), t) for t in ("a", "a<image>")], SamplingParams(max_tokens=1)
    )
    assert spelt.prompt.endswith("a<image><|end|>[assistant]")
    assert spelt.prompt_token_ids.count(placeholder) == plain.prompt_token_ids.count(placeholder)


def test_a_prompt_has_the_tokens_of_the_processors_own_template(tmp_path):
    """As in LLaVA 1.5, the template is in chat_template.json, and the tokenizer adds BOS."""
    _, image_processor = tiny_vision.save("llava", tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    template = tokenizer.chat_template.replace("{{ bos_token }}", "Look: ")
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        "<s> $A", None, [("<s>", tokenizer.bos_token_id)]
    )
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    processor = LlavaProcessor(image_processor, tokenizer, patch_size=4, chat_template=template)

    messages = chat("ab", picture(0), "cd", picture(1))
    [expected] = processor.apply_chat_template(messages, tokenize=True, add_generation_prompt=True)
    [result] = generate(start(tmp_path), [messages], SamplingParams(max_tokens=1))
    assert result.prompt_token_ids == expected and expected[0] == tokenizer.bos_token_id


@pytest.mark.slow
def test_the_same_bytes_after_a_kill(cli, command, tmp_path):
    command += write_scans(tmp_path / "scans", 150)
    expected, journal = cli(*command)[1].encode(), tmp_path / "out.jsonl.journal"
    with program(*command, "-o", "out.jsonl", "--max-num-seqs", 2) as child:
        while not journal.exists() or journal.read_bytes().count(b"\n") < 20:
            assert child.poll() is None, child.stderr.read()
            time.sleep(0.005)
        child.kill()
    assert child.returncode == -signal.SIGKILL and not (tmp_path / "out.jsonl").exists()
    with recorded_ids() as ids:
        assert cli(*command, "-o", "out.jsonl")[0] == 3
    assert len(ids) < 140 and (tmp_path / "out.jsonl").read_bytes() == expected


@pytest.mark.slow
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_the_same_bytes_under_ray(cli, command, tmp_path):
    pytest.importorskip("ray")
    command += write_scans(tmp_path / "scans", 30)
    expected = cli(*command)[1].encode()
    try:
        host = Host()
    except NoNamespace as error:
        pytest.skip(f"Ray is run only in a network namespace, and none can be made: {error}")
    with contextlib.closing(host):
        job = host.python("-m", "batchgen", *command, "-dp", 2, "-o", "out.jsonl", folder=tmp_path)
        _, err = job.communicate(timeout=400)
    assert job.returncode == 3 and (tmp_path / "out.jsonl").read_bytes() == expected, err
