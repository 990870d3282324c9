"""`--template`: what is filled in, what stays text, and what earns a warning."""

import json

import pytest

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


def test_columns(fill, caplog):
    rows = [{"id": 5, "q": "{a} [b]", "a": [1, 2]}, {"q": "x", "a": None}, {"q": "y"}]
    found = fill('{id}. {q} {a} \\boxed{} {"k": 1} {{a}} {z}', rows)
    assert found[0].prompt == '5. {a} [b] [1, 2] \\boxed{} {"k": 1} {[1, 2]} {z}'
    assert found[0].metadata == {"q": "{a} [b]", "a": [1, 2]} and caplog.text.count("{z}") == 1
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
        ("{{question}}", "For the value alone, write {question}"),
        ("{{turns[0]}}", "For the value alone, write {turns[0]}"),
        ("{{ question }}", "Did you mean {question}?"),
        ("{Question}", "Did you mean {question}?"),
        ("{qestion}", "Did you mean {question}?"),
        ("{question!r}", "Did you mean {question}?"),
        ("{row.question}", "Did you mean {question}?"),
        ("{turn[0]}", "Did you mean {turns}?"),
        ("{turns[0}", "Did you mean {turns}?"),
        ("{question", "is not closed"),
        ("{context}", "names no column"),
        ("{context[0]}", "names no column"),
    ],
)
def test_a_near_miss_earns_one_warning(fill, caplog, place, advice):
    assert all(prompts(fill("{id} " + place, [ROW, ROW | {"id": 8}])))
    assert len(caplog.records) == 1 and advice in caplog.text
