"""CSV that is not as Python writes it: other escapes, other encodings, and cells of many lines."""

import cProfile
import csv
import io
import random

import pytest

from batchgen import BatchgenError
from input_files import essence, outcomes, prompts

RUSSIAN = "id,prompt\n1,Привет\n2,plain\n"


def random_cells(rng, alphabet, count):
    return ["x" + "".join(rng.choices(alphabet, k=rng.randint(0, 8))) for _ in range(count)]


def as_spark_writes(cell):
    if not set(cell) & set('",\n'):
        return cell
    return '"' + cell.replace("\\", "\\\\").replace('"', '\\"') + '"'


def test_the_columns_are_named_whatever_the_cells_hold(cli, tmp_path):
    cell = '"First add,\none, two, three, four, and five\nprompt\na; b; c\n"'
    (tmp_path / "a.csv").write_text("question,answer\n" + f"Why?,{cell}\n" * 30)
    status, _, err = cli("check", tmp_path / "a.csv")
    assert status == 1 and "seem to be 'question', 'answer'. Name one" in err


def test_sparks_escapes_fail_with_the_remedy(read):
    found = read("a.csv", 'prompt\nfirst\n"say \\"hi\\"\nand then\nbye"\nlast\n')
    assert prompts(found) == ["first", None, None, None, "last"]
    assert "In Spark, save with escape" in str(found[1].prompt)


def test_a_cell_may_end_with_a_backslash(read):
    found = read("a.csv", 'id,prompt\n1,"C:\\a, b\\"\n2,"two\nlines"\n3,"D:\\"\n')
    assert prompts(found) == ["C:\\a, b\\", "two\nlines", "D:\\"]


@pytest.mark.parametrize("header", ["prompt", "prompt,answer", "answer,prompt"])
def test_no_piece_of_a_cell_is_a_prompt(read, header):
    rng, names = random.Random(header), header.split(",")
    for _ in range(300):
        rows = [random_cells(rng, 'ab ,""\n\n', len(names)) for _ in range(4)]
        text = "\n".join([header, *(",".join(map(as_spark_writes, row)) for row in rows)])
        found = prompts(read("a.csv", text))
        whole = [row[names.index("prompt")] for row in rows]
        assert set(found) <= {*whole, None}, text
        assert found == whole or None in found, text


@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_what_python_writes_comes_back(read, width, end):
    rng, names = random.Random(width), ["prompt", "a", "b"][:width]
    for _ in range(200):
        rows, out = [random_cells(rng, 'a ,;""\\\r\n\té', width) for _ in range(4)], io.StringIO()
        rows[0][0] = 'x"'  # Until it shows a doubled quote, a file could be Spark's.
        quoting = csv.QUOTE_ALL if end == "\n" else csv.QUOTE_MINIMAL  # which quotes a lone CR
        csv.writer(out, lineterminator=end, quoting=quoting).writerows([names, *rows])
        found = read("a.csv", out.getvalue())
        assert [[r.prompt, *r.metadata.values()] for r in found] == rows, out.getvalue()


@pytest.mark.parametrize(
    ("name", "cell", "warns"),
    [
        ("prompt", "[{'role': 'user', 'content': 'Hi'}]", True),
        ("prompt", "[{'content': 'Hi', 'role': 'user'}\n {'content': 'Yes'}]", True),
        ("prompt", '[{""from"": ""human"", ""value"": ""Hi""}]', True),
        ("prompt", "[{'a': 1}] is a list", False),
        ("messages", '[{""role"": ""user"", ""content"": ""Hi""}]', False),
    ],
)
def test_a_conversation_printed_in_a_cell(read, caplog, name, cell, warns):
    assert outcomes(read("a.csv", f'{name}\n"{cell}"\n"{cell}"\n')) == [0, 1]
    assert caplog.text.count("looks like a printed conversation") == warns


def test_a_file_in_another_encoding_is_shown_with_the_remedy(read, caplog):
    read("a.csv", RUSSIAN.encode("cp1251"))
    assert "line 2 has '1,Ïðèâåò'" in caplog.text and "--encoding" in caplog.text
    (request,) = read("a.jsonl", '"Привет"'.encode("cp1251"))
    assert "--encoding" in str(request.prompt)


@pytest.mark.parametrize("encoding", ["cp1251", "koi8-r", "shift_jis", "utf-16-le", "utf-8-sig"])
def test_encoding(read, caplog, encoding):
    for name, text in {
        "a.csv": RUSSIAN,
        "a.txt": "Привет\nplain",
        "a": '"Привет"\n"plain"',
    }.items():
        assert prompts(read(name, text.encode(encoding), encoding=encoding)) == ["Привет", "plain"]
    assert not caplog.text


def test_a_named_encoding_is_never_second_guessed(read):
    found = read("a.csv", RUSSIAN.encode("cp1251"), encoding="utf-8")
    assert outcomes(found) == ["invalid_encoding", "2"]
    with pytest.raises(BatchgenError, match="is not utf-16"):
        read("a.csv", RUSSIAN.encode("utf-16-le"), encoding="utf-16")
    for name in ("russian", "base64"):
        with pytest.raises(BatchgenError, match=f"must be a text encoding.*{name}"):
            read("a.csv", RUSSIAN, encoding=name)
    with pytest.raises(BatchgenError, match="--encoding is for text"):
        read("a.parquet", b"", encoding="cp1251")


def test_adding_encoding_runs_only_the_garbled_rows_again(run, tmp_path):
    out = tmp_path / "out.jsonl"
    run(RUSSIAN.encode("cp1251"), "-o", out, name="a.csv")
    status, _, err = run(None, "-o", out, "--encoding", "cp1251", name="a.csv")
    assert status == 0 and "Resuming: 1 done, 1 to go" in err
    run(RUSSIAN.encode(), "-o", tmp_path / "clean.jsonl", name="b.csv")
    assert out.read_bytes() == (tmp_path / "clean.jsonl").read_bytes()


def test_a_row_may_be_wide(read):
    names = [f"c{number}" for number in range(16_000)]
    found = read("a.csv", f"{','.join(names)},prompt\n{','.join(names)},hi")
    assert essence(found) == [(0, "hi", dict(zip(names, names, strict=True)))]


@pytest.mark.parametrize("row", ['a","b', '"a', '"a\\"', 'a,"b\\",c', 'a"'])
def test_broken_quotes_take_linear_work(read, row):
    def calls(count):
        with cProfile.Profile() as profile:
            assert read("a.csv", "prompt,x\n" + f"{row}\n" * count + '"end')
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(2000) < 12 * calls(200)
