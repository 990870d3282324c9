"""Reading the files that people have. No model is needed."""

import codecs
import gzip
import json
import tracemalloc

import pytest

from batchgen import BatchgenError
from batchgen.data.errors import RequestError
from batchgen.data.sampling_params import given
from batchgen.job.readers import records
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
        monkeypatch.setattr(records, "_PIECE", size)
        assert essence(read(name, content)) == CLEAN, size


def test_windows_1252(read, caplog):
    assert essence(read("a.csv", table(";").encode("cp1252"))) == CLEAN
    assert "Windows-1252" in caplog.text
    assert outcomes(read("a.txt", "é\n".encode() + b"\xe9\nb")) == [0, "invalid_encoding", 2]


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
        ("a.tsv", 'id\tprompt\n1\t"Open\n2\t15"\n3\t"a\nb"', ['"Open', '15"', "a\nb"]),
        ("a.csv", "Prompt,,\nid,prompt,answer\n1,hello,x", ["hello"]),
        ("a.csv", 'prompt,"Expected\nanswer"\na,b', ["a"]),
        ("a.csv", 'id,prompt,"City, State"\n1,  a,b', ["  a"]),
        ("a.csv", 'prompt,x\n"Say:\nhe said "hi"\nmore\nend",1\nnext,2', [None] * 4 + ["next"]),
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
        ("a.json", ARRAY.replace('"two', "two"), ["1", "invalid_json", "3"], 7),
        ("a.json", ARRAY.replace('""\n  },', '""'), ["1", "invalid_json", "3"], 7),
        ("a.json", ARRAY[:-30], ["1", "2", "invalid_json"], 12),
        ("a.json", ARRAY[:-2], ["1", "2", "3", "invalid_json"], 16),
        ("a.json", '[\n{"a": b}, {"id": 2, "prompt": "c"},\n"d"]', ["invalid_json", 2, 2], 2),
        ("a.json", '["a", 5, "b"]', [0, "invalid_request", 2], 1),
        ("a.json", SPREAD.replace('""\n}', '""'), ["1", "invalid_json", "3"], 6),
        ("a.csv", 'prompt\n"one\ntwo', ["invalid_row", 1], 2),
        ("a.csv", 'id,prompt\n1,"open\n2,b\n3,"c"\n', ["invalid_row", "2", "3"], 2),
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
        ("a.csv", "prompt,Prompt\na,b", "two columns"),
        ("a.csv", table().encode("utf-16-le"), "zero bytes"),
        ("a.xlsx", b"PK\x03\x04....", "Excel"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-12], "cannot read"),
    ],
)
def test_a_file_that_cannot_be_read(read, name, content, cause):
    with pytest.raises(BatchgenError, match=cause):
        read(name, content)


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("a.jsonl", '"a"\n"', '"\n"b"'),
        ("a.json", '["a", "', '", "b"]'),
        ("a.csv", "prompt\na\n", "\nb"),
    ],
)
def test_a_huge_record_is_never_held_whole(tmp_path, name, before, after):
    with gzip.open(tmp_path / f"{name}.gz", "wt", compresslevel=1) as file:
        file.writelines([before, *["x" * 2**20] * 160, after])
    tracemalloc.start()
    found = requests_in(tmp_path / f"{name}.gz")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert outcomes(found) == [0, "line_too_long", 2] and peak < 80 * 2**20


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
