"""`--template`: what is filled in, what stays text, and what is refused."""

import json
import re

import pytest

import tiny
from batchgen.formats.readers.records import Record, Row
from batchgen.job.request_parser import RequestParser
from batchgen.job.rows import Rows
from batchgen.protocol.errors import UsageError
from input_files import prompts, requests_in

ROW = {
    "id": 7,
    "question": "Why?",
    "turns": ["a", "b"],
    "doc": {"the text": "c", "tags": [{"é": 1}]},
}


@pytest.fixture
def fill(tmp_path):
    def requests(template, rows=(ROW,)):
        path = tmp_path / ("a.csv" if isinstance(rows, str) else "a.json")
        path.write_text(rows if isinstance(rows, str) else json.dumps(rows))
        return requests_in(path, template=template)

    return requests


def test_columns(fill):
    rows = [{"id": 5, "q": "{a} [b]", "a": [1, 2]}, {"q": "x", "a": None}, {"q": "y"}]
    found = fill('{id}. {q} {a} \\boxed{} {"k": 1} {"{"}a} {1, 2}', rows)
    assert found[0].prompt == '5. {a} [b] [1, 2] \\boxed{} {"k": 1} {a} {1, 2}'
    assert found[0].metadata == {"q": "{a} [b]", "a": [1, 2]}
    assert all("no value for {" in str(request.prompt) for request in found[1:])
    assert "fields: 'id', 'q', 'a'" in str(fill("{x}", rows)[0].prompt)
    assert prompts(fill("{q} {options}", [{"q": "Q", "options": ["a"]}])) == ['Q ["a"]']
    assert prompts(fill("<{the_text}>", "T\nThe Text,n\nhi,1")) == ["<hi>"]


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        ("Q: {turns[0]} ({id})", "Q: a (7)"),
        ("{turns[-1]} {turns.0}", "b a"),
        ("{doc.tags[0].é} {doc.tags}", '1 [{"é": 1}]'),
        ("{doc[the text]} {doc['the text']} {doc[\"the text\"]}", "c c c"),
        ('{question} as {"answer": [1.5]}', 'Why? as {"answer": [1.5]}'),
        ("\\boxed{{question}} x^{2} {0.5}", "\\boxed{Why?} x^{2} {0.5}"),
        ("{id} \\boxed{question} \\frac{id}{turns}", "7 \\boxed{question} \\frac{id}{turns}"),
        ("\\frac{{id}}{{id}} \\sqrt[3]{x} \\text{{cm}}", "\\frac{7}{7} \\sqrt[3]{x} \\text{{cm}}"),
        ("x_{i}^{id} e^{{id}} \\{a\\}", "x_{i}^7 e^{7} \\{a\\}"),
        ('{"a": {"b": {id}}} {question: string}', '{"a": {"b": 7}} {question: string}'),
        ('{id} {"{"}qestion} {"{"}{question}}', "7 {qestion} {Why?}"),
    ],
)
def test_paths(fill, caplog, template, prompt):
    assert prompts(fill(template)) == [prompt] and not caplog.text


def test_paths_in_a_table(fill):
    assert prompts(fill("{a.b} {c[1]}", 'a.b,C\nx,"[1, ""y""]"')) == ["x y"]
    assert "c, for {c[1]} in --template, is not JSON" in str(fill("{c[1]}", "c\n['x']")[0].prompt)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{turns[2]}", "turns is a list of 2"),
        ("{doc.text}", "doc has the keys 'the text', 'tags'"),
        ("{question[0]}", "question is 'Why?'"),
        ("{question.__class__}", "question is 'Why?'"),
    ],
)
def test_a_path_that_leads_nowhere_fails_its_line(fill, template, cause):
    assert f"no value for {template} in --template: {cause}" in str(fill(template)[0].prompt)


@pytest.mark.parametrize(
    ("place", "advice"),
    [
        ("{{question}}", "value, write {question}"),
        ("{{turns[0]}}", "value, write {turns[0]}"),
        ("{{ question }}", "Did you mean {question}?"),
        ("{Question}", "Did you mean {question}?"),
        ("{qestion}", "Did you mean {question}?"),
        ("{question!r}", "Did you mean {question}?"),
        ("{row.question}", "Did you mean {question}?"),
        ("{turn[0]}", "Did you mean {turns}?"),
        ("{turns[0}", "Did you mean {turns}?"),
        ("{question", "no closing brace"),
        ("{question:>10}", "Did you mean {question}?"),
        ("\\boxed{{qestion}}", "Did you mean {question}?"),
    ],
)
def test_a_near_miss_is_refused(fill, place, advice):
    with pytest.raises(UsageError, match=re.escape(advice)) as refusal:
        fill("{id} " + place)
    assert '{"{"}' in str(refusal.value)


def test_a_placeholder_is_never_sent_as_written(fill):
    rows = [{"text1": "a"}, {"text1": "a", "text2": "b"}]
    assert prompts(fill("{text1}{text2}", rows)) == [None, "ab"]
    with pytest.raises(UsageError, match="which names no column"):
        fill("{a} {context}", "a,b\n1,2")


def test_a_near_miss_ends_the_job_before_the_model_is_looked_at(run, tmp_path):
    for flag in ("--template", "--system", "--choice"):
        flags = (
            flag,
            "{id}",
            flag,
            "{qestion}",
            "--model",
            tmp_path / "absent",
            "-o",
            tmp_path / "out",
        )
        status, _, err = run([ROW], *flags)
        assert status == 2 and f"{flag} has {{qestion}}" in err


def test_system_and_choice_take_placeholders(run):
    rows = [{"prompt": "a", "x": "b", "y": "c</s>"}, {"prompt": "a", "x": "cd", "y": "e"}]
    flags = ("--system", "Be {x}.", "--choice", "{x}", "--choice", "{y}", "--return-token-ids")
    status, results, _ = run(rows, *flags)
    assert status == 0
    for row, result in zip(rows, results, strict=True):
        assert f"[system]Be {row['x']}." in tiny.tokenizer().decode(result["prompt_token_ids"])
        assert [choice["text"] for choice in result["choices"]] == [row["x"], row["y"]]
    as_control = run(rows[:1], "--system", "Be b.", "--choice", "b", "--choice", "c</s>")[1]
    assert as_control[0]["choices"][1]["logprob"] != results[0]["choices"][1]["logprob"]


def test_bytes_fail_in_a_prompt_and_come_back_as_data():
    def request(**flags):
        row = Row(prompt="a", blob=b"\xff", nested=[b"\xff"])
        return RequestParser(Rows(**flags))(Record.holding(1, row))

    assert request().metadata == {"blob": "/w==", "nested": ["/w=="]}
    for flags in ({"prompt_field": "blob"}, {"template": "{blob}"}, {"system": "{nested}"}):
        assert "bytes" in str(request(**flags).prompt) and prompts([request(**flags)]) == [None]
