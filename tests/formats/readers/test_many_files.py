"""Folders, globs, URLs and repeated `-i`: many files are one job."""

import bz2
import contextlib
import functools
import gzip
import http.server
import json
import lzma
import os
import re
import shutil
import threading
import urllib.parse
from pathlib import Path

import fsspec
import pytest
from huggingface_hub import HfFileSystem

from batchgen import BatchgenError
from batchgen.formats.readers.source import Input, Source
from batchgen.job.rows import Rows
from input_files import CLEAN, JSONL, ROWS, essence, prompts, requests_in, table
from jobs import before_each_result, stopped_after

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(*names):
    """Each file's one prompt is its name."""
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(json.dumps(name) + "\n")


def save_parts(folder, count=3, each=4):
    """Returns the same rows as the lines of one file."""
    rows = [{"prompt": "ab" * (n % 5 + 1), "n2": n} for n in range(count * each)]
    Path(folder).mkdir()
    for part in range(count):
        some = pa.Table.from_pylist(rows[part * each : (part + 1) * each])
        pq.write_table(some, f"{folder}/part-{part}.parquet")
    return rows


def test_the_order_is_as_given_and_then_by_name():
    save("d/b.jsonl", "d/a/z.jsonl", "d/c.json", "x1.jsonl", "x2.jsonl", "[x].jsonl")
    found = requests_in("x2.jsonl", "d", "x?.jsonl", "[x].jsonl", "**/z.*")
    names = ["x2.jsonl", "d/a/z.jsonl", "d/b.jsonl", "d/c.json", "x1.jsonl", "x2.jsonl"]
    names += ["[x].jsonl", "d/a/z.jsonl"]
    assert [(r.id, r.prompt, r.file) for r in found] == [(i, n, n) for i, n in enumerate(names)]


def test_what_lies_beside_the_data_is_left_out(caplog):
    data = ["d/license.jsonl", "d/part.jsonl", "d/state.json"]
    save(*data, "d/README.md", "d/LICENSE.txt", "d/_SUCCESS", "d/.part.jsonl.crc", "d/.git/a.json")
    save("d/~$part.csv", "d/Thumbs.db", "d/_delta_log/0.json", "d/_delta_log/0.checkpoint.parquet")
    save("d/out.jsonl", "d/out.jsonl.manifest", "d/out.jsonl.journal")
    os.symlink("..", "d/loop")
    assert prompts(requests_in("d")) == data and "WARNING" not in caplog.text
    assert prompts(requests_in("d/*part.*")) == ["d/part.jsonl"]
    assert prompts(requests_in("d/*.md")) == ["d/README.md"]
    assert prompts(requests_in("d/out*")) == ["d/out.jsonl"]


def test_a_delta_table_that_still_holds_removed_rows():
    save("d/old.jsonl", "d/new.jsonl", "d/_delta_log/0.json")
    Path("d/_delta_log/1.json").write_text('{"commitInfo":{}}\n{"remove":{"path":"old.jsonl"}}\n')
    with pytest.raises(BatchgenError, match="Delta table"):
        requests_in("d")


@pytest.mark.parametrize(
    ("wanted", "other"),
    [
        ("d/a.jsonl", "d/b.md"),
        ("d/part.jsonl", "d/part.jsonl.1"),
        ("d/x/a.jsonl.gz", "d/notes.txt"),
        ("d/test.jsonl", "d/train.jsonl"),
        ("d/Test/0.jsonl", "d/Train/0.jsonl"),
        ("d/eval.jsonl", "d/train.jsonl"),
        ("d/test_eval.jsonl", "d/train_eval.jsonl"),
        ("d/training_set.jsonl", "d/validation_set.jsonl"),
        ("d/data/test-0.jsonl", "d/data/validation-0.jsonl"),
    ],
)
def test_an_ambiguous_folder_is_refused_with_a_glob_that_works(wanted, other):
    save(wanted, other)
    with pytest.raises(BatchgenError, match="with a glob") as caught:
        requests_in("d")
    assert prompts(requests_in(re.search("-i '(.*?)'", str(caught.value))[1])) == [wanted]
    assert prompts(requests_in("d/*", format="jsonl")) == sorted([wanted, other])


def test_an_export_in_the_input_folder_is_no_input(run, cli):
    save("d/a.jsonl", "d/b.jsonl")
    assert run(None, "-i", "d", "-o", "out.jsonl")[0] == 0
    expected = Path("out.jsonl").read_bytes()
    assert cli("status", "out.jsonl", "--export", "d/so-far.csv")[0] == 0
    assert run(None, "-i", "d", "-o", "out.jsonl", "--overwrite")[0] == 0
    assert Path("out.jsonl").read_bytes() == expected


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ("absent.jsonl", "cannot read absent.jsonl: No such file"),
        ("*.csv", r"no file matches \*.csv"),
        ("d", "It has 'd/part-0': pass --input-format"),
        ("lfs", "lfs/a.parquet is only a pointer"),
        ("wrong", "wrong/a.csv has no column for the prompt"),
        ("memory://absent.jsonl", "cannot read memory://absent.jsonl: No such file"),
        ("memory://absent/*.csv", "no file matches"),
        ("nosuch://a.jsonl", "cannot read nosuch://a.jsonl: Protocol not known"),
    ],
)
def test_an_input_that_cannot_be_read_is_named(argument, cause):
    save("a.jsonl", "d/part-0", "lfs/a.parquet", "wrong/a.csv")
    Path("lfs/a.parquet").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:1")
    with pytest.raises(BatchgenError, match=cause):
        requests_in("a.jsonl", argument)


@pytest.mark.parametrize(
    ("extension", "compress"),
    [
        ("gz", gzip.compress),
        ("bz2", bz2.compress),
        ("xz", lzma.compress),
        ("zst", functools.partial(pa.compress, codec="zstd", asbytes=True)),
    ],
)
def test_compression(read, extension, compress):
    text = table().encode()
    assert essence(read(f"a.csv.{extension}", compress(text[:30]) + compress(text[30:]))) == CLEAN
    with pytest.raises(BatchgenError, match=f"cannot read .*a.jsonl.{extension}"):
        read(f"a.jsonl.{extension}", compress(JSONL.encode())[:-12])


def test_a_file_system_of_fsspec(tmp_path):
    rows, root = save_parts("parts"), f"memory://{tmp_path.name}"
    save("parts/README.md", "parts/.cache/a.parquet")
    fsspec.filesystem("memory").put("parts", root, recursive=True)
    shutil.make_archive("all", "zip", "parts")
    expected = [row["prompt"] for row in rows]
    for url in (root, f"{root}/part-*", f"file://{tmp_path}/parts", "zip://*.parquet::all.zip"):
        assert prompts(requests_in(url)) == expected, url
    assert requests_in(root)[4].file == f"{root}/part-1.parquet"
    assert prompts(requests_in(f"{root}/part-1.parquet")) == expected[4:8]


@pytest.fixture
def server(monkeypatch):
    """It serves the current folder whole, with no ranges, and counts the downloads."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def copyfile(self, source, out):
            server.downloads += 1
            out.write(source.read(40 if "cut" in self.path else -1))

        def log_message(self, *parts):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.downloads, server.address = 0, f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_the_web(server, run):
    Path("a.csv.gz").write_bytes(gzip.compress(table().encode()))
    Path("cut.jsonl").write_text(JSONL)
    pq.write_table(pa.Table.from_pylist(ROWS), "a.parquet")
    url = f"http://{server.address}"
    assert essence(requests_in(f"{url}/a.csv.gz?download=true")) == CLEAN
    expected, server.downloads = run(None, "-i", "a.parquet")[1], 0
    assert run(None, "-i", f"{url}/a.parquet")[:2] == (0, expected) and server.downloads == 1
    with pytest.raises(BatchgenError, match=r"cannot read http.*cut.jsonl"):
        requests_in(f"{url}/cut.jsonl")
    with pytest.raises(BatchgenError, match=f"cannot read {url}/absent: .*404") as caught:
        requests_in(f"http://me:secret@{server.address}/absent?signature=secret")
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    "url",
    [
        "http://SECRET@{}",
        "http://me:SECRET@SECRET@{}",
        "http://me:SECRET/SECRET@{}",
        "http://{}?sig=SECRET&by=a@SECRET#SECRET",
        "simplecache::http://{}?sig=SECRET",
        "simplecache::http://me:SECRET@{}?SECRET",
    ],
)
def test_no_secret_of_a_url_is_shown_or_stored(server, run, url):
    Path("a.csv").write_text("prompt,x\nfine,1\n,2\n")
    status, _, err = run(None, "-i", "a.csv", "-i", url.format(f"{server.address}/absent.csv"))
    assert status == 1 and "SECRET" not in err
    status, _, err = run(
        None, "-i", "a.csv", "-i", url.format(f"{server.address}/a.csv"), "-o", "o"
    )
    assert "SECRET" not in err + "".join(path.read_text() for path in Path().glob("o*"))
    if "SECRET/" in url:
        assert status == 1 and "%2F" in err
    else:
        last = json.loads(Path("o").read_text().splitlines()[-1])
        assert status == 3 and last["error"]["file"].endswith(f"http://{server.address}/a.csv")


@pytest.fixture
def hub(monkeypatch):
    """A stand-in for the Hub, with one data set of 100 shards. It notes each call to its API."""
    files = {f"data/part-{n:03}.jsonl": b'"%d"' % n for n in range(100)}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = urllib.parse.unquote(self.path.partition("?")[0])
            if "/resolve/main/" in path:
                body = files[path.partition("/resolve/main/")[2]]
            else:
                server.calls.append(path)
                tree = [{"type": "directory", "path": "data", "oid": "0"}]
                if path.endswith("/data"):
                    tree = [
                        {"type": "file", "path": name, "size": len(data), "oid": data.hex()}
                        for name, data in files.items()
                    ]
                body = json.dumps(tree if "/tree/" in path else {"id": "org/set"}).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *parts):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.calls, server.files = [], files
        settings = {"endpoint": f"http://127.0.0.1:{server.server_port}", "token": False}
        system = HfFileSystem(**settings, skip_instance_cache=True)
        monkeypatch.setattr(fsspec, "url_to_fs", lambda url: (system, url.removeprefix("hf://")))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("ending", ["data", "data/part-*"])
def test_the_hub_is_not_asked_about_each_shard(hub, ending):
    given = Input(files=(f"hf://datasets/org/set/{ending}",))
    with contextlib.closing(Source(given, Rows().is_prompt)) as source:
        assert sum(1 for _ in source.records()) == 100
        assert [record.read() for record in source.records()] == [*map(str, range(100))]
        assert sum(path.endswith("/tree/main/data") for path in hub.calls) == 1
        source.require_unchanged()
        assert len(hub.calls) < 10
        hub.files["data/part-007.jsonl"] = b'"x"'
        with pytest.raises(BatchgenError, match=r"part-007\.jsonl changed"):
            source.require_unchanged()


def test_an_error_names_its_file(run, cli):
    save("a.jsonl")
    Path("b.csv").write_text("prompt,x\nfine,1\n,2\n")
    status, results, err = run(None, "-i", "a.jsonl", "-i", "b.csv")
    assert status == 3 and [result["id"] for result in results] == [0, 1, 2]
    assert (results[2]["error"]["file"], results[2]["error"]["line"]) == ("b.csv", 3)
    assert "Line 3 of b.csv failed" in err
    assert cli("check", "a.jsonl", "b.csv")[1].startswith("b.csv: line 3: empty_prompt")
    assert "file" not in run(None, "-i", "b.csv")[1][1]["error"]


def test_a_glob_that_the_shell_expanded(run):
    save("a.jsonl", "b.jsonl")
    status, results, err = run(None, "-i", "a.jsonl", "b.jsonl")
    assert (status, results) == (2, []) and "quotes around a glob" in err


def test_many_files_resume_and_shard_as_one(run, cli):
    rows, sampled = save_parts("parts"), ["--temperature", 1]
    run(rows, *sampled, "-o", "one.jsonl")
    expected = Path("one.jsonl").read_bytes()
    job = [*sampled, "-i", "parts", "-o", "parts/out.jsonl"]
    with stopped_after(5):
        assert run(None, *job)[0] == 130
    assert "Resuming: 5 done, 7 to go" in run(None, *job)[2]
    assert Path("parts/out.jsonl").read_bytes() == expected
    err = run(None, *job)[2]
    assert "the job is unchanged" in err
    shutil.copy("parts/part-0.parquet", "parts/part-3.parquet")
    assert "Resuming: 12 done, 4 to go" in run(None, *job)[2]

    run(None, *sampled, "-i", "parts/part-[012]*", "--shard", "0/2", "-o", "0.jsonl")
    run(rows, *sampled, "--shard", "1/2", "-o", "1.jsonl")
    assert cli("merge", "0.jsonl", "1.jsonl")[1].encode() == expected


def test_an_input_is_never_the_output(run):
    save("d/a.jsonl", "d/b.jsonl")
    status, _, err = run(None, "-i", "d", "-o", "d/b.jsonl", "--overwrite")
    assert status == 1 and "d/b.jsonl is the input file" in err


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
@pytest.mark.parametrize("inputs", [["d/b.*"], ["d"]])
def test_an_input_that_is_rewritten_during_the_run(run, monkeypatch, kind, inputs):
    def write(name, letter, count):
        rows = [{"id": f"{letter}{n}", "prompt": letter, "x": letter * 9000} for n in range(count)]
        if kind == "parquet":
            pq.write_table(pa.Table.from_pylist(rows), f"{name}.parquet", row_group_size=2)
        else:
            Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def rewrite(result):
        if result.id == "b1":
            write("d/b", "c", 20)

    os.mkdir("d")
    write("d/a", "a", 2)
    write("d/b", "b", 30)
    monkeypatch.setattr("batchgen.job.window.WINDOW_BYTES", 30_000)
    job = ["-i", inputs[0].replace("*", kind)]
    with before_each_result(rewrite):
        status, _, err = run(None, *job, "-o", "out")
    assert status == 1 and f"d/b.{kind} changed while" in err and "Run the same command" in err
    ran = {json.loads(line)["id"] for line in Path("out.journal").read_text().splitlines()}
    assert ran <= {"a0", "a1", "b0", "b1", "b2"}
    assert run(None, *job, "-o", "out")[0] == 0
    assert [*map(json.loads, Path("out").read_text().splitlines())] == run(None, *job)[1]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_pipe_is_read_again_from_its_copy(name):
    Path("a.jsonl").write_text(JSONL * 2000)
    pq.write_table(pa.Table.from_pylist(ROWS * 2000), "a.parquet")
    os.mkfifo(f"pipe-{name}")
    feed = functools.partial(Path(f"pipe-{name}").write_bytes, Path(name).read_bytes())
    threading.Thread(target=feed, daemon=True).start()
    with contextlib.closing(Source(Input(files=(f"pipe-{name}",)), Rows().is_prompt)) as source:
        source.make_repeatable()
        assert next(source.records()).read() == ROWS[0]
        for _ in range(2):
            assert [record.read() for record in source.records()] == ROWS * 2000
