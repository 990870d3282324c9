"""Reading the files that people have. No model is needed."""

import codecs
import gzip
import itertools
import json
import tracemalloc

import pytest

from batchgen import BatchgenError
from batchgen.formats.readers import jsons, records
from batchgen.formats.writers.stored import StoredOutput
from batchgen.protocol.errors import RequestError
from batchgen.protocol.sampling_params import given
from input_files import ARRAY, CLEAN, JSONL, LAYOUTS, SPREAD, essence, outcomes, requests_in, table

SAVINGS = {
    "plain": str.encode,
    "mark": lambda content: content.encode("utf-8-sig"),
    "utf-16": lambda content: content.encode("utf-16"),
    "utf-16-be": lambda content: codecs.BOM_UTF16_BE + content.encode("utf-16-be"),
    "crlf": lambda content: content.replace("\n", "\r\n").encode(),
    "cr": lambda content: content.replace("\n", "\r").encode(),
    "blank ends": lambda content: f"\n\n{content}\n \n".encode(),
    "no last newline": lambda content: content.rstrip("\n").encode(),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ways_of_saving(read, layout, monkeypatch):
    name, content = LAYOUTS[layout]
    for saving, save in SAVINGS.items():
        end = {"crlf": "\r\n", "cr": "\r"}.get(saving, "\n") if "sv" in name.lower() else "\n"
        expected = [(id, prompt.replace("\n", end), data) for id, prompt, data in CLEAN]
        assert essence(read(name, save(content))) == expected, saving  # A cell keeps its own.
    assert essence(read(name + ".gz", gzip.compress(content.encode("utf-16")))) == CLEAN
    for size in (2, 3, 7) if "spread" not in layout else (30,):  # as if its lines were very long
        monkeypatch.setattr(records, "_PIECE_SIZE", size)
        monkeypatch.setattr(jsons, "_READ_SIZE", size)
        assert essence(read(name, content)) == CLEAN, size


@pytest.mark.parametrize("encoding", ["cp1252", "cp1251"])
def test_no_encoding_is_guessed(read, encoding):
    found = read("a.csv", "prompt\nplain\n€5\nmore".encode(encoding))
    assert outcomes(found) == [0, "invalid_encoding", 2] and "--encoding" in str(found[1].prompt)
    assert outcomes(read("a.txt", "a\n€5\nb".encode(encoding))) == [0, "invalid_encoding", 2]
    assert outcomes(read("a.json", '["a", "€5"]'.encode(encoding))) == [0, "invalid_encoding"]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-32"])
@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_wide_text_without_a_utf16_mark_needs_the_flag(read, name, encoding):
    content = JSONL.encode(encoding)
    assert {"--encoding" in str(request.prompt) for request in read(name, content)} == {True}
    assert read(name, content, encoding=encoding) == read(name, JSONL)


def test_joined_files_each_have_a_byte_order_mark(read):
    assert essence(read("a.jsonl", JSONL.encode("utf-8-sig") * 2)) == CLEAN * 2


def test_plain_text(read):
    found = read("a.txt", ' one, "two" \r\n\r\n{"not": "json"}\u2028same')
    assert [(r.line, r.prompt) for r in found] == [
        (1, ' one, "two" '),
        (3, '{"not": "json"}\u2028same'),
    ]


def test_a_tables_columns_are_data(read):
    options = '"{""n"": ""2""}"'
    (row,) = read("a.csv", f"prompt,n,seed,options,,n\nHi,3,wheat,{options},,4\n")
    assert row.metadata == {"n": "3", "seed": "wheat", "n (column 6)": "4"}
    assert given(row.params) == {"n": 2}
    assert [r.prompt for r in read("a.csv", 'prompt\na, b\n"c, d"\n"e" f')] == [
        "a, b",
        "c, d",
        '"e" f',
    ]
    mixed = read("a.tsv", 'prompt\tprompt_token_ids\n"Hi" there\t\n\t[1, 2]\n')
    assert [r.prompt for r in mixed] == ['"Hi" there', (1, 2)]


@pytest.mark.parametrize(
    ("name", "content", "prompts"),
    [
        (
            "a.tsv",
            'id\tprompt\n1\t"Hi," I said\n2\t15"\n3\t"a\nb"',
            ['"Hi," I said', '15"', "a\nb"],
        ),
        ("a.csv", "Prompt,,\nid,prompt,answer\n1,hello,x", ["hello"]),
        ("a.csv", 'prompt,"Expected\nanswer"\na,b', ["a"]),
        ("a.csv", 'id,prompt,"City, State"\n1,  a,b', ["  a"]),
        ("a.jsonl", '"a"\n{\n "stop": [\n  "END"\n ]}', ["a"] + [None] * 4),
    ],
)
def test_nothing_is_misread_silently(read, name, content, prompts):
    assert [r.prompt if isinstance(r.prompt, str) else None for r in read(name, content)] == prompts


def test_numbers_typed_as_strings(read):
    line = dict(
        prompt_token_ids=["5", 6.0],
        max_tokens="16",
        top_p=" .5",
        ignore_eos="TRUE",
        stop="7",
        seed="",
    )
    (request,) = read("a.jsonl", json.dumps(line | {"id": 3.0}))
    assert (request.id, request.prompt) == (3, (5, 6))
    assert given(request.params) == dict(max_tokens=16, top_p=0.5, ignore_eos=True, stop=("7",))


@pytest.mark.parametrize(
    ("name", "content", "expected", "line"),
    [
        ("a.jsonl", '{"id": "1",\n' + JSONL, ["invalid_json", "1", "2", "3"], 1),
        ("a.jsonl", "[1]\n" + JSONL, ["invalid_request", "1", "2", "3"], 1),
        ("a.json", '["a",\n{"prompt": "b",\n "x": 1e999},\n"c"]', [0, "invalid_json", 2], 2),
        ("a.json", '["a", 5, "b"]', [0, "invalid_request", 2], 1),
        ("a.csv", 'id,prompt\n1,"a\nb"\n2,b,c\n3,c\n', ["1", "invalid_row", "3"], 4),
    ],
)
def test_a_broken_record_fails_alone(read, name, content, expected, line):
    found = read(name, content)
    assert outcomes(found) == expected
    assert [r.line for r in found if isinstance(r.prompt, RequestError)] == [line]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "Title\nquestion;answer\na;b", "columns seem to be 'question', 'answer'"),
        ("a.json", ARRAY.replace('"two', "two"), "not valid JSON in line 9: Expecting value"),
        ("a.json", ARRAY.replace('""\n  },', '""'), "not valid JSON in line 11"),
        ("a.json", ARRAY[:-30], "not valid JSON in line 14"),
        ("a.json", ARRAY[:-2], "array that is never closed"),
        ("a.json", ARRAY.encode("utf-16-le"), "--encoding"),
        ("a.json", "[" * 5000, "nested over 100 levels"),
        ("a.json", SPREAD.replace('""\n}', '""'), "not valid JSON in line 10"),
        ("a.csv", 'prompt\n"one\ntwo', "stray quote in the row that starts in line 2"),
        ("a.csv", 'id,prompt\n0,a\n1,"open\n2,b\n3,"c"\n', "stray quote .* line 3"),
        ("a.tsv", 'id\tprompt\n1\t"open\n2\tb\n', "stray quote .* line 2"),
        ("a.csv", 'prompt,x\n"Say:\nhe said "hi"\nend",1\nnext,2', "stray quote .* line 2"),
        ("a.csv", "prompt\none\rtwo\n", "carriage return outside quotes in line 2"),
        ("a.csv", "prompt,Größe\na,b".encode("cp1252"), "header in which .*--encoding"),
        ("a.csv", "prompt,Prompt\na,b", "two columns"),
        ("a.csv", table().encode("utf-16-le"), "zero bytes"),
        ("a.xlsx", b"PK\x03\x04....", "Excel"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-12], "cannot read"),
    ],
)
def test_a_file_that_cannot_be_read(read, name, content, cause):
    with pytest.raises(BatchgenError, match=cause):
        read(name, content)


def test_a_huge_line_is_never_held_whole(tmp_path):
    with gzip.open(tmp_path / "a.jsonl.gz", "wt", compresslevel=1) as file:
        file.writelines(['"a"\n"', *["x" * 2**20] * 160, '"\n"b"'])
    tracemalloc.start()
    found = requests_in(tmp_path / "a.jsonl.gz")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert outcomes(found) == [0, "line_too_long", 2] and peak < 80 * 2**20


@pytest.mark.parametrize(
    ("name", "before", "piece", "after"),
    [
        ("a.json", '["', "x", '"]'),
        ("a.csv", "prompt\n", "x", "\n"),
        ("a.csv", 'prompt\n"', "x\n", '"'),
    ],
)
def test_a_huge_record_is_refused_unless_batchgen_wrote_it(
    read, tmp_path, monkeypatch, name, before, piece, after
):
    monkeypatch.setattr(records, "_PIECE_SIZE", 100)
    monkeypatch.setattr(jsons, "_READ_SIZE", 100)
    monkeypatch.setattr(jsons, "MAX_RECORD_SIZE", 1000)
    monkeypatch.setattr("batchgen.formats.readers.source.MAX_RECORD_SIZE", 1000)
    assert read(name, before + piece * 400 + after)[0].prompt == piece * 400
    with pytest.raises(BatchgenError, match=r"line \d .*is over 64 MiB"):
        read(name, before + piece * 2000 + after)
    (tmp_path / f"{name}.manifest").touch()
    assert read(name, before + piece * 2000 + after)[0].prompt == piece * 2000


def test_a_result_over_the_limits_on_input_is_read_back(tmp_path):
    nested = json.loads("[" * 100 + "]" * 100)
    output = {"text": "x" * (records.MAX_RECORD_SIZE + 1), "finish_reason": "length"}
    line = {"id": 0, "outputs": [output], "usage": None, "error": None, "metadata": {"a": nested}}
    (tmp_path / "out.jsonl").write_text(json.dumps(line) + "\n")
    with (tmp_path / "out.jsonl").open("rb") as file:
        (entry,) = StoredOutput(file, "out.jsonl").entries(None, itertools.count())
    assert entry.outcome["outputs"] == [output] and entry.columns["a"] == nested


def test_the_limit_on_nesting(read):
    lines = (f'{{"prompt": "a", "x": {"[" * depth}{"]" * depth}}}' for depth in (99, 100, 10**6))
    assert outcomes(read("a.jsonl", "\n".join(lines))) == [0, "invalid_json", "invalid_json"]


def test_id_field_and_system(read):
    own = [{"role": "system", "content": "Mine"}]
    rows = [{"key": "k", "id": 1, "prompt": "a"}, {"key": 2, "messages": own}, {"prompt": "b"}]
    first, second, third = read("a.json", json.dumps(rows), id_field="key", system="Be brief")
    assert (first.id, first.metadata) == ("k", {"id": 1})
    assert [message["content"] for message in first.prompt.messages] == ["Be brief", "a"]
    assert second.prompt.messages == own and "--id-field" in str(third.prompt)
