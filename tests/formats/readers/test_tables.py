"""CSV and TSV: the header, quotes and encodings."""

import contextlib
import csv
import random
import re

import pytest

from batchgen import BatchgenError
from batchgen.formats.readers.source import Input, Source
from batchgen.job.rows import Rows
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


def test_sparks_escapes_are_refused_with_the_remedy(read):
    with pytest.raises(BatchgenError, match=r"starts in line 3.*In Spark, save with escape"):
        read("a.csv", 'prompt\nfirst\n"say \\"hi\\"\nand then\nbye"\nlast\n')


def test_a_cell_may_end_with_a_backslash(read):
    found = read("a.csv", 'id,prompt\n1,"C:\\a, b\\"\n2,"two\nlines"\n3,"D:\\"\n')
    assert prompts(found) == ["C:\\a, b\\", "two\nlines", "D:\\"]


@pytest.mark.parametrize("header", ["prompt", "prompt,answer", "answer,prompt"])
def test_no_piece_of_a_cell_is_a_prompt(read, header):
    """Spark's file is read whole if it escapes no quote, and is otherwise refused."""
    rng, names = random.Random(header), header.split(",")
    whole = refused = 0
    for attempt in range(300):
        alphabet = 'ab ,""\n\n' if attempt % 2 else "ab ,\n\n"
        rows = [random_cells(rng, alphabet, len(names)) for _ in range(4)]
        text = "\n".join([header, *(",".join(map(as_spark_writes, row)) for row in rows)])
        if '\\"' not in text:
            assert prompts(read("a.csv", text)) == [row[names.index("prompt")] for row in rows]
            whole += 1
        elif not python_could_write(text):
            with pytest.raises(BatchgenError, match="In Spark"):
                read("a.csv", text)
            refused += 1
    assert whole >= 150 and refused > 120


def python_could_write(text):
    cell = r'("([^"]|"")*"|[^",\n]*)'  # RFC 4180
    return re.fullmatch(rf"{cell}([,\n]{cell})*", text)


AWKWARD = [*'a ,;|""\\\r\n\t\'=é\0\x1f\x85\u2028\ufeff', "prompt", "\r\n", '\\"', "sep=;"]


@pytest.mark.parametrize("width", [1, 2, 3])
@pytest.mark.parametrize("delimiter", ",;\t|")
def test_what_python_writes_comes_back(tmp_path, width, delimiter):
    rng, path = random.Random(f"{width}{delimiter}"), tmp_path / "a.csv"
    for _ in range(300):
        names = rng.sample(["prompt", *rng.sample(["a", "b, c", 'd"', "e\nf"], width - 1)], width)
        rows = [
            ["".join(rng.choices(AWKWARD, k=rng.randint(0, 5))) for _ in names] for _ in range(5)
        ]
        rows.insert(rng.randint(0, 5), names)
        end, quoting = rng.choice(["\r\n", "\n"]), rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        if end == "\n" and any("\r" in cell for row in rows for cell in row):
            quoting = csv.QUOTE_ALL  # Otherwise `csv` may not read its own file back.
        with path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, delimiter=delimiter, lineterminator=end, quoting=quoting)
            writer.writerows([names, *rows])
        with contextlib.closing(Source(Input(files=(str(path),)), Rows().is_prompt)) as source:
            found = [record.read() for record in source.records()]
        filled = [row for row in rows if "".join(row).strip()]
        assert found == [dict(zip(names, row, strict=True)) for row in filled], path.read_bytes()


def test_cells_that_look_like_something_else(read, caplog):
    assert prompts(read("a.csv", "word\na\nword\n", prompt_field="word")) == ["a", "word"]
    found = read("a.csv", 'prompt,x\n"a, b\\",",c\\"\n\ufeffd,\0\n')
    assert essence(found) == [(0, "a, b\\", {"x": ",c\\"}), (1, "\ufeffd", {"x": "\0"})]
    assert not caplog.text
    assert prompts(read("a.csv", "prompt,x\na,1\n" * 3)) == ["a", "prompt", "a", "prompt", "a"]
    assert caplog.text.count("repeats its header") == 1


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ("id,kind,body\n1,image,a\n2,text,b\n3,image,c", "'id', 'kind', 'body'"),
        ("id,kind\n1,text\n2,image", "'id', 'kind'"),
        (",kind\n0,text\n1,image", "'', 'kind'"),
        ("id,kind\n\n1,image\n\n2,text\n3,image", "'id', 'kind'"),
        ("id,tags\n1,a\n2,a;text;b\n3,c", "'id', 'tags'"),
        ("Title\nid;kind\n1;text\n2;image", "'id', 'kind'"),
        ('word\napple\n""\ntext\npear', "'word'"),
        ("word\napple\ntext\npear", "'word'"),
    ],
)
def test_a_row_of_data_is_never_the_header(read, content, columns):
    with pytest.raises(BatchgenError, match=f"columns seem to be {columns}. Name one"):
        read("a.csv", content, prompt_field="text")


@pytest.mark.parametrize(
    "top",
    [
        "Survey\nTEXT;id",
        "Survey;\nMay;\n;\ntext;id",
        "Survey, May\n\ntext;id",
        '"Survey\ntext"\ntext;id',
        "sep=;\ntext;id",
    ],
)
def test_a_title_above_the_header(read, top):
    assert essence(read("a.csv", f"{top}\nhi;7\n", prompt_field="text")) == [("7", "hi", {})]


@pytest.mark.parametrize("title", ["Survey\n", 'Survey, May\n""', "# Saved in May\n# By me"])
def test_a_title_above_one_column(read, title):
    assert prompts(read("a.csv", f"{title}\nprompt\na\nb")) == ["a", "b"]


def test_a_leading_apostrophe_is_taken_off_only_in_an_output(read, tmp_path):
    content = "prompt,response,finish_reason,error\n'=1+1,a,stop,\n"
    assert prompts(read("a.csv", content)) == ["'=1+1"]
    (tmp_path / "a.csv.manifest").touch()
    assert prompts(read("a.csv", content)) == ["=1+1"]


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
    with pytest.raises(BatchgenError, match="cannot be decoded"):
        read("a.csv", RUSSIAN.encode("utf-16-le"), encoding="utf-16")
    for name in ("russian", "base64"):
        with pytest.raises(BatchgenError, match=f"must be a text encoding.*{name}"):
            read("a.csv", RUSSIAN, encoding=name)
    with pytest.raises(BatchgenError, match="--encoding is for text"):
        read("a.parquet", b"", encoding="cp1251")


def test_adding_encoding_runs_only_the_failed_rows_again(run, tmp_path):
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
