"""Any result that batchgen writes, in any format, is read back whole."""

import json
import random

import openai.types
import pandas as pd
import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from batchgen.compare.outcomes import read_outcomes
from batchgen.formats.openai.endpoints import BY_URL
from batchgen.formats.writers.flat import Entry, as_dict
from batchgen.formats.writers.formats import OutputWriter, format_for
from batchgen.formats.writers.results import result_line
from batchgen.job.earlier_output import earlier_output
from batchgen.protocol.prompt import Chat
from batchgen.protocol.request import Output, Request, Result, Usage

PIECES = [
    *"a é\"',;=-@\\\t\r\n\0\x1b\x85\u2028\ufeff😀{[",
    "\r\n",
    ": ",
    "null",
    "NaN",
    "7",
    "response",
]
COLUMNS = ["PAR1", '{"a', "=b", "Response", "error", "outputs", "output_index", "metadata", "é\n,"]
FORMATS = [
    *((name, False) for name in ("x.jsonl", "x.jsonl.gz", "x.csv", "x.csv.zst", "x.parquet")),
    ("x.jsonl", True),
]


class Maker(random.Random):
    def text(self, shortest=0):
        return "".join(self.choices(PIECES, k=self.randint(shortest, 5)))

    def value(self, depth=2):
        values = [None, True, self.randint(-(2**70), 2**70), self.random(), self.text()]
        if depth:
            values += [[self.value(depth - 1)], {self.text(): self.value(depth - 1)}]
        return self.choice(values)

    def number(self):
        return -(10 ** self.uniform(-30, 4))

    def ids(self):
        return [self.randrange(2**18) for _ in range(self.randrange(4))]

    def token(self):
        text = self.choice([None, self.text()])
        return {"token_id": self.randrange(2**18), "token": text, "logprob": self.number()}

    def logprobs(self):
        return [self.token() | {"top": [self.token() for _ in self.ids()]} for _ in self.ids()]

    def some(self, **fields):
        return {name: value for name, value in fields.items() if self.random() < 0.4}

    def output(self):
        echoed = [self.token() | {"logprob": None, "top": []}] * self.randrange(2)
        reason = self.choice(["stop", "length", "tool_calls", "repetition"])
        return {"text": self.text(), "finish_reason": reason} | self.some(
            reasoning=self.text(1),  # CSV has one spelling for null and for empty text.
            tool_calls=[{"name": self.text(), "arguments": {self.text(): self.value()}}],
            warning="unparsed_tool_call",
            token_ids=self.ids(),
            logprobs=echoed + self.logprobs(),
        )

    def outcome(self):
        if self.random() < 0.2:
            error = {"code": "invalid_request", "message": self.text(), "line": None}
            return {"outputs": [], "usage": None, "error": error}
        outputs = [self.output() for _ in self.ids()]
        return {"outputs": outputs, "usage": None, "error": None} | self.some(
            prompt_token_ids=self.ids(),
            prompt_logprobs=[None, *self.logprobs()],
            score={"logprob": self.number(), "tokens": 2, "is_greedy": False},
            choice=self.text(1),
            choices=[{"text": self.text(), "logprob": self.number(), "probability": 0.25}],
        )

    def entry(self, names):
        identity = self.text(1)
        columns = {name: self.text() for name in names} | {"id": identity}
        return Entry(identity, columns, self.outcome())


def write(path, entries, flat=False):
    with path.open("wb") as file:
        writer = OutputWriter(format_for(path, None, flat), file.write, None)
        for entry in entries:
            writer.expect(entry.columns, ())
            writer.write(entry)
        writer.finish()
        writer.close()


def read(path):
    with earlier_output(str(path), None) as earlier:
        return list(earlier.entries)


@pytest.mark.parametrize(("name", "flat"), FORMATS)
def test_any_result_is_read_back(tmp_path, name, flat):
    for seed in range(30):
        maker, path = Maker(seed), tmp_path / name
        names = maker.sample(COLUMNS, 3)
        entries = [maker.entry(names) for _ in range(maker.randint(1, 12))]
        write(path, entries, flat)
        for written, found in zip(entries, read(path), strict=True):
            assert (found.id, found.outcome) == (written.id, written.outcome), seed
            # A column that has a result's name is renamed, so only the cells are compared.
            assert sorted(as_dict(found.columns).values()) == sorted(written.columns.values()), seed
        assert len(list(read_outcomes(str(path)))) == len(entries)


@pytest.mark.parametrize(
    "name",
    [
        "x.jsonl",
        pytest.param("x.csv", marks=pytest.mark.slow),
        pytest.param("x.parquet", marks=pytest.mark.slow),
    ],
)
def test_a_result_may_be_longer_and_deeper_than_a_request(tmp_path, name):
    deep = json.loads("[" * 99 + "]" * 99)
    outputs = [{"text": "a" * 77_000_000, "finish_reason": "length"}]
    write(
        tmp_path / name,
        [Entry(0, {"deep": deep}, {"outputs": outputs, "usage": None, "error": None})],
    )
    (found,) = read(tmp_path / name)
    is_whole = found.outcome["outputs"] == outputs  # apart, so that pytest prints none of it
    assert is_whole


def test_an_echoed_prompt_is_compared_in_every_format(run, cli, tmp_path):
    body = {"prompt": "ab", "echo": True, "logprobs": 1}
    run([{"custom_id": "c", "url": "/v1/completions", "body": body}], "-o", tmp_path / "out")
    for name in ("out.parquet", "out.csv", "out.jsonl"):
        assert run(None, "-o", tmp_path / name, "--flat")[0] == 0
        assert cli("compare", tmp_path / "out", tmp_path / name)[0] == 0
        assert cli("status", tmp_path / "out", "--export", tmp_path / f"again-{name}")[0] == 0
        assert cli("compare", tmp_path / name, tmp_path / f"again-{name}")[0] == 0


def test_a_csv_that_pandas_turned_into_parquet(run, cli, tmp_path):
    lines = [
        {"prompt": "ab", "logprobs": 1, "return_token_ids": True},
        {"prompt": "c", "n": 2, "temperature": 1},
    ]
    _, expected, _ = run(lines)
    run(None, "-o", tmp_path / "out.csv")
    table = pd.read_csv(tmp_path / "out.csv", engine="python")
    table.to_parquet(tmp_path / "draft.parquet")
    status, results, err = run(None, "--draft-file", tmp_path / "draft.parquet")
    assert (status, results) == (0, expected) and "--draft-file" not in err
    for column in ("logprobs", "tool_calls", "token_ids", "output_index", "finish_reason"):
        for cell in ("no JSON", "[1]", 1.5):
            table.assign(**{column: cell}).to_parquet(tmp_path / "draft.parquet")
            assert run(None, "--draft-file", tmp_path / "draft.parquet")[:2] == (0, expected)


@pytest.mark.parametrize(
    ("endpoint", "kind"),
    [
        ("/v1/chat/completions", ChatCompletion),
        ("/v1/completions", openai.types.Completion),
        ("/v1/responses", Response),
    ],
)
def test_a_reply_that_repeated_itself_is_cut_in_openais_terms(endpoint, kind):
    output = Output(text="a", finish_reason="repetition", token_ids=None)
    result = Result(id=0, outputs=[output], usage=Usage(prompt_tokens=1, completion_tokens=1))
    line = result_line(Request(0, Chat([]), api=BY_URL[endpoint]), result, "model")
    body = kind.model_validate(json.loads(line)["response"]["body"])
    assert (
        body.status == "incomplete"
        if kind is Response
        else body.choices[0].finish_reason == "length"
    )
