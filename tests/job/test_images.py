"""Every way to give an image makes the same request, and a row reads only what it may."""

import base64
import csv
import io
import json
import os
import pickle
import shutil
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from batchgen.frontend.images.loading import load_image
from batchgen.job import images
from batchgen.job.images import ImageReader
from batchgen.job.resume.journal import key_of
from batchgen.protocol.errors import BatchgenError, RequestError
from batchgen.protocol.sizes import request_bytes
from input_files import requests_in
from pictures import BLUE, GREEN, RED, colours, data_url, pdf, png, tiff

PART, TEXT = {"type": "image"}, {"type": "text", "text": "What?"}


def asking(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "data").mkdir()
    (folder / "red.png").write_bytes(png(RED))
    (folder / "a b.png").write_bytes(png(RED))
    (folder / "blue.png").write_bytes(png(BLUE))
    (tmp_path / "secret.png").write_bytes(png(GREEN))
    return folder


@pytest.fixture
def read(folder):
    def requests(lines, **flags):
        (folder / "in.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        return requests_in(folder / "in.jsonl", **flags)

    return requests


def test_every_form_of_a_line_gives_one_request(read, folder):
    url, bare = data_url(png(RED)), base64.b64encode(png(RED)).decode()
    parts = [
        {"type": "image_url", "image_url": {"url": url, "detail": "high"}},
        {"type": "image_url", "image_url": (folder / "a b.png").as_uri()},
        {"type": "input_image", "image_url": url, "detail": "auto", "file_id": None},
        {"type": "image", "image": "red.png", "text": None},
        {"type": "image", "path": str(folder / "red.png")},
        {"type": "image", "base64": bare},
    ]
    plain = [{"role": "user", "content": "What?"}]
    lines = [
        *({"messages": asking(part, TEXT)} for part in parts),
        {"messages": asking(PART | {"index": 0}, TEXT), "images": ["red.png"]},
        {"messages": [plain[0] | {"images": [bare]}]},
        {"messages": plain, "image": {"bytes": None, "path": "red.png"}},
        {"prompt": "What?", "multi_modal_data": {"image": ["red.png"]}},
        {"custom_id": "a", "body": {"messages": asking(parts[0], TEXT)}},
        {"custom_id": "b", "url": "/v1/responses", "body": {"input": asking(parts[2], TEXT)}},
    ]
    requests = read(lines, chat=True)
    assert list(map(colours, requests)) == [[RED]] * len(lines)
    assert [request.prompt.messages for request in requests] == [asking(PART, TEXT)] * len(lines)
    assert len({request.images[0].digest for request in requests}) == 1
    assert not any(request.metadata for request in requests)


def test_images_keep_their_order(read, folder):
    (folder / "two.pdf").write_bytes(pdf(GREEN, BLUE))
    red, answer = {"type": "image", "url": "red.png"}, {"role": "assistant", "content": "Red."}
    mixed, turns, indexed, raw = read(
        [
            {"messages": asking(PART, TEXT, red), "images": ["two.pdf"]},
            {"messages": [*asking(red), answer, *asking(TEXT)], "image": "blue.png"},
            {
                "messages": asking(PART | {"index": 1}, PART | {"index": 0}),
                "images": ["red.png", "blue.png"],
            },
            {"prompt": "<image><image>", "images": ["blue.png", "red.png"]},
        ]
    )
    assert colours(mixed) == [GREEN, BLUE, RED]
    assert mixed.prompt.messages == asking(PART, PART, TEXT, PART)
    assert colours(turns) == [RED, BLUE]
    assert turns.prompt.messages == [*asking(PART), answer, *asking(PART, TEXT)]
    assert colours(indexed) == colours(raw) == [BLUE, RED]
    assert raw.prompt == "<image><image>"


def test_low_detail_scales_an_image_down(read):
    url = data_url(png(RED, (1024, 256)))
    parts = [{"type": "input_image", "image_url": url, "detail": one} for one in ("low", "high")]
    [request] = read([{"messages": asking(*parts)}])
    assert [load_image(image).size for image in request.images] == [(512, 128), (1024, 256)]
    assert request.images[0].digest != request.images[1].digest


def test_what_cannot_be_read_fails_its_own_line(read, folder, monkeypatch):
    os.mkfifo(folder / "pipe")
    (folder / "large.png").write_bytes(bytes(2001))
    monkeypatch.setattr(images, "MAX_FILE_BYTES", 2000)
    monkeypatch.setattr(images, "MAX_IMAGES", 3)
    cells = {
        "cannot read gone.png: No such file": "gone.png",
        "not a regular file": "pipe",
        "limit of 2,000 bytes": "large.png",
        "may have 3 images": ["red.png"] * 4,
        "only http and https": "s3://key:SECRET@bucket/a.png",
        "base64 is damaged": "data:image/png;base64,a",
        "not int": 7,
        "no bytes, path or url": {"file": "red.png"},
        "null": "a\0.png",
    }
    lines = [{"prompt": "a", "image": cell} for cell in (*cells.values(), "red.png")]
    *failures, good = map(colours, read(lines))
    for cause, failure in zip(cells, failures, strict=True):
        assert failure.startswith("invalid_image") and cause in failure and "SECRET" not in failure
    assert good == [RED]
    messages = {
        "1 image parts that name no image, and 0": asking(PART),
        "'max_pixels'": asking({"type": "image", "image": "red.png", "max_pixels": 9}),
        "role 'system' cannot": [{"role": "system", "content": [PART]}],
    }
    for cause, request in zip(
        messages, read({"messages": m} for m in messages.values()), strict=True
    ):
        assert cause in colours(request)


def test_a_row_cannot_read_outside_the_allowed_folders(read, folder, tmp_path):
    secret = tmp_path / "secret.png"
    (folder / "link.png").symlink_to(secret)
    (folder / "up").symlink_to(tmp_path)
    (folder / "inner.png").symlink_to("red.png")
    (tmp_path / "data-2").mkdir()
    shutil.copy(secret, tmp_path / "data-2")
    paths = ["../secret.png", str(secret), secret.as_uri(), "link.png", "up/secret.png"]
    paths += ["../data-2/secret.png", f"file://{folder}/%2E%2E/secret.png", {"path": "link.png"}]
    lines = [{"prompt": "a", "image": path} for path in paths]
    for request in read([*lines, {"prompt": "a", "image": "../absent.png"}]):
        assert "outside the allowed folders" in colours(request)
    assert [*map(colours, read(lines, allowed_folder=str(tmp_path)))] == [[GREEN]] * len(paths)
    assert colours(read([{"prompt": "a", "image": "../data/inner.png"}])[0]) == [RED]


def test_a_path_is_relative_to_its_own_file(tmp_path):
    for name, colour in (("a", RED), ("b", BLUE)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "x.png").write_bytes(png(colour))
        (tmp_path / name / "in.csv").write_text("prompt,image\nWhat?,x.png\n")
    assert [*map(colours, requests_in(tmp_path / "*/in.csv"))] == [[RED], [BLUE]]


def test_columns_of_images(folder):
    rows = {
        "question": ["What?"] * 2,
        "picture": [Image.new("RGB", (4, 4), c) for c in (RED, BLUE)],
    }
    datasets.Dataset.from_dict(rows).to_parquet(folder / "hub.parquet")
    lists = {"question": ["What?"] * 2, "Picture": [[png(RED)], [None, pdf(BLUE)]]}
    pq.write_table(pa.table(lists), folder / "lists.parquet")
    with open(folder / "paths.csv", "w", newline="") as file:
        cells = [("question", "picture"), ("What?", "red.png"), ("What?", '["blue.png"]')]
        csv.writer(file).writerows(cells)
    for name in ("hub.parquet", "lists.parquet", "paths.csv"):
        for flags in ({"prompt_field": "question"}, {"template": "What?"}):
            requests = requests_in(folder / name, image_field=["picture"], **flags)
            assert list(map(colours, requests)) == [[RED], [BLUE]]
            assert requests[1].prompt.messages == asking(PART, TEXT)
            assert requests[1].metadata.keys() <= {"question"}

    messages = [asking({"type": "image", "image": {"bytes": png(RED)}}, TEXT)]
    pq.write_table(pa.table({"messages": messages}), folder / "chats.parquet")
    assert colours(requests_in(folder / "chats.parquet")[0]) == [RED]


def test_rows_without_an_image(read):
    lines = [
        {"q": "a", "x": "blue.png", "y": "red.png"},
        {"q": "a", "x": None, "y": ""},
        {"q": "a"},
    ]
    both, neither, absent = map(colours, read(lines, image_field=["y", "x"], prompt_field="q"))
    assert (both, neither) == ([RED, BLUE], []) and "no 'y' for --image-field" in absent
    assert "no image in x" in colours(read(lines, image_field=["x"], template="Describe.")[1])


def test_a_folder_of_scans(folder, tmp_path):
    (folder / "train").mkdir()
    (folder / "train/book.PDF").write_bytes(pdf(GREEN, BLUE))
    (folder / "test.tif").write_bytes(tiff(BLUE, RED))
    (folder / "locked.pdf").write_bytes(pdf(RED, is_encrypted=True))
    (folder / "link.png").symlink_to(tmp_path / "secret.png")
    (folder / ".DS_Store").write_bytes(b"\0")
    os.mkfifo(folder / "pipe.png")
    requests = requests_in(folder, template="What?")
    found = {request.id: colours(request) for request in requests}
    assert list(found) == sorted(found)
    assert "locked.pdf: the PDF is encrypted" in found.pop("locked.pdf")
    assert "outside the allowed folders" in found.pop("link.png")
    assert "not a regular file" in found.pop("pipe.png")
    assert found == {
        "a b.png": [RED],
        "blue.png": [BLUE],
        "red.png": [RED],
        "test.tif#page=1": [BLUE],
        "test.tif#page=2": [RED],
        "train/book.PDF#page=1": [GREEN],
        "train/book.PDF#page=2": [BLUE],
    }
    assert requests[-1].metadata == {"path": "train/book.PDF", "page": 2}
    assert requests[-1].prompt.messages == asking(PART, TEXT)
    assert [r.id for r in requests_in(folder / "t*/*.PDF")] == list(found)[-2:]
    alone = requests_in(folder / "train/book.PDF", pdf_dpi=72)[0]
    assert (alone.id, alone.prompt.messages) == ("book.PDF#page=1", asking(PART))
    assert load_image(alone.images[0]).size == (36, 18)
    assert colours(requests_in(folder / "link.*", allowed_folder=str(tmp_path))[0]) == [GREEN]


def test_a_folder_of_text_documents(tmp_path):
    text = "Dear Zoë,\n\nHello.\n"
    (tmp_path / "a.txt").write_text(text)
    (tmp_path / "b.md").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "c").write_bytes(text.encode("utf-16"))
    (tmp_path / "d.txt").write_bytes(text.encode("cp1252"))
    (tmp_path / "e.png").write_bytes(png(RED))
    with pytest.raises(BatchgenError, match="--input-format files"):
        requests_in(tmp_path)
    *texts, latin, image = requests_in(tmp_path, format="files")
    assert [(r.id, r.prompt) for r in texts] == [("a.txt", text), ("b.md", text), ("c", text)]
    assert latin.id == "d.txt" and "--encoding" in colours(latin)
    assert colours(image) == [RED]
    [filled] = requests_in(
        tmp_path / "d.txt", format="files", encoding="cp1252", template="{path}: {text}"
    )
    assert filled.prompt == f"d.txt: {text}"


def test_keys_follow_content_and_a_worker_needs_no_file(read, folder):
    def request(image):
        return read([{"prompt": "a", "image": image}])[0]

    red = request("red.png")
    assert key_of(red) == key_of(request("a b.png")) != key_of(request("blue.png"))
    assert key_of(request("http://a.test/x?1")) != key_of(request("http://a.test/x?2"))
    (folder / "red.png").write_bytes(png(GREEN) + bytes(10**6))
    changed = request("red.png")
    assert key_of(changed) != key_of(red)
    assert request_bytes(changed) > 10**5 > request_bytes(red)
    shutil.rmtree(folder)
    assert colours(pickle.loads(pickle.dumps(red))) == [RED]


def test_images_from_python(folder, tmp_path):
    reader, picture = ImageReader(folder=str(folder)), Image.open(io.BytesIO(png(RED)))
    for image in (picture, picture.convert("RGBA"), np.asarray(picture), png(RED), "red.png"):
        for prompt in (
            {"prompt": "<image>", "multi_modal_data": {"image": image}},
            asking({"type": "image", "image": image}, TEXT),
            asking({"type": "image_pil", "image_pil": image}),
        ):
            _, [found] = reader.from_python(prompt)
            assert load_image(found).getpixel((0, 0)) == RED
    _, [found] = reader.from_python({"prompt": "a", "image": Path(tmp_path, "secret.png")})
    assert load_image(found).getpixel((0, 0)) == GREEN
    with pytest.raises(RequestError, match="outside the allowed folders"):
        reader.from_python({"prompt": "a", "image": str(tmp_path / "secret.png")})


def test_a_model_of_text_fails_each_line_with_an_image(run, tmp_path):
    (tmp_path / "red.png").write_bytes(png(RED))
    status, [failed, good], _ = run([{"prompt": "a", "image": "red.png"}, {"prompt": "a"}])
    assert (status, failed["error"]["code"], good["error"]) == (3, "unsupported", None)
