"""Structured output, judged by `jsonschema` and `re`."""

import json
import re
from pathlib import Path
from unittest import mock

import pydantic
import pytest
import torch

import harness
import tiny
from batchgen import SamplingParams
from harness import engine_of, generate, start

jsonschema = pytest.importorskip("jsonschema")


def record(**properties):
    closed = dict(required=list(properties), additionalProperties=False)
    return dict(type="object", properties=properties, **closed)


WORD, DIGIT = dict(type="string", maxLength=8), dict(type="integer", minimum=0, maximum=9)
TREE = record(value=DIGIT, child=dict(anyOf=[dict(type="null"), {"$ref": "#/$defs/tree"}]))
SCHEMAS = [
    record(name=WORD, age=dict(type="integer", minimum=0, maximum=120)),
    record(label=dict(enum=["positive", "négatif", 3, None]), sure=dict(type="boolean")),
    dict(type="array", items=DIGIT, minItems=2, maxItems=5),
    record(day=dict(type="string", format="date")),
    record(code=dict(type="string", pattern="^[A-Z]{2}-[0-9]{3}$")),
    record(inner=record(tags=dict(type="array", items=WORD, maxItems=2))),
    dict(anyOf=[record(kind=dict(const="a"), x=DIGIT), record(kind=dict(const="b"), y=WORD)]),
    {"$defs": {"tree": TREE}, "$ref": "#/$defs/tree"},
    dict(type="array", prefixItems=[WORD, dict(type="boolean")], items=False, minItems=2),
    record(price=dict(type="number", minimum=0.5, maximum=99), note=WORD)
    | dict(required=["price"]),
]


def ask(llm, prompt="a", **fields):
    (result,) = generate(llm, [prompt], SamplingParams(**dict(max_tokens=300) | fields))
    return result


def valid_outputs(llm, prompt, max_tokens):
    """Of 200 samples under the ten schemas, how many ended. Each of those must be valid."""
    common = dict(n=20, temperature=1, max_tokens=max_tokens)
    params = [SamplingParams(structured_outputs={"json": s}, **common) for s in SCHEMAS]
    ended = 0
    for schema, result in zip(
        SCHEMAS, generate(llm, list(map(prompt, SCHEMAS)), params), strict=True
    ):
        texts = [output.text for output in result.outputs if output.finish_reason == "stop"]
        assert len(result.outputs) == 20 and texts
        for text in texts:
            jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
        ended += len(texts)
    return ended


@pytest.mark.parametrize("where", ["cpu", harness.ON_GPU])
def test_every_finished_output_is_valid(checkpoint, where):
    assert valid_outputs(start(checkpoint(), where), lambda schema: "a", 120) > 150


@pytest.mark.slow
def test_on_a_real_model(record_property):
    def prompt(schema):
        return {"messages": [{"role": "user", "content": f"Write JSON for {json.dumps(schema)}"}]}

    ended = valid_outputs(start("HuggingFaceTB/SmolLM2-135M-Instruct"), prompt, 60)
    record_property("ended", ended)
    assert ended > 150


def test_choices_and_regexes(checkpoint):
    llm, choices = (
        start(checkpoint()),
        ["7", "a", "ab", 'a "b"\n', "é|😀\\", "", "▁a\x7f", "a</s>b"],
    )
    result = ask(llm, structured_outputs={"choice": choices}, temperature=3, n=300)
    assert {output.text for output in result.outputs} == set(choices)
    result = ask(llm, structured_outputs={"regex": r"[0-9]{3}-(x|yz)"}, temperature=1, n=20)
    assert all(re.fullmatch(r"[0-9]{3}-(x|yz)", output.text) for output in result.outputs)


def test_thousands_of_choices(checkpoint):
    labels = [f"label {number}" for number in range(2500)]
    assert ask(start(checkpoint()), structured_outputs={"choice": labels}).outputs[0].text in labels


def test_a_schema_in_parquet_must_be_text(run, tmp_path):
    pyarrow, parquet = map(pytest.importorskip, ("pyarrow", "pyarrow.parquet"))
    for schema, status in (({"const": 1}, 3), ('{"const": 1}', 0)):
        rows = [{"prompt": "a", "options": {"structured_outputs": {"json": schema}}}]
        parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "in.parquet")
        assert run(None, name="in.parquet")[0] == status


def test_a_model_that_loves_whitespace(checkpoint):
    spaces = tiny.tokenizer().convert_tokens_to_ids(["▁", "<0x20>", "<0x0A>"])
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": record(a=DIGIT)}}
    result = ask(start(checkpoint()), response_format=form, logit_bias=dict.fromkeys(spaces, 100))
    (output,) = result.outputs
    assert output.finish_reason == "stop" and list(json.loads(output.text)) == ["a"]


def test_an_output_cut_by_length_says_so(checkpoint):
    (output,) = ask(
        start(checkpoint()), response_format={"type": "json_object"}, max_tokens=1
    ).outputs
    assert (output.text[0], output.finish_reason) == ("{", "length")


@pytest.mark.parametrize("where", ["cpu", harness.ON_GPU])
@pytest.mark.parametrize("sequences", [5, pytest.param(1, marks=pytest.mark.slow)])
def test_the_same_bytes_in_any_batch(checkpoint, where, sequences):
    """Free requests are among them, and some are pre-empted."""
    forms = [{"json": schema} for schema in SCHEMAS] + [None] * 4
    common = dict(temperature=1, max_tokens=60, logprobs=1, repetition_penalty=1.2)
    params = [SamplingParams(structured_outputs=form, **common) for form in forms]
    prompts, found = harness.random_prompts([55] * len(forms)), []
    for options in (dict(), dict(max_num_seqs=sequences), dict(kv_cache_tokens=384)):
        llm = start(checkpoint(), where, **options)
        engine_of(llm).scheduler.horizon = 0
        found.append(generate(llm, prompts, params))
    assert engine_of(llm).scheduler.preemptions and not any(r.error for r in found[0])
    assert found[0] == found[1] == found[2]


def test_a_grammar_is_compiled_once(checkpoint):
    from batchgen.frontend.grammar.compiler import Grammars

    with mock.patch.object(
        Grammars, "_compile", autospec=True, side_effect=Grammars._compile
    ) as spy:
        llm = start(checkpoint())
        for _ in range(3):
            ask(llm, structured_outputs={"json": record(a=DIGIT)}, max_tokens=2)
    assert spy.call_count == 1


def test_pydantics_own_types(checkpoint):
    class File(pydantic.BaseModel, extra="forbid"):
        id: pydantic.UUID4
        path: Path

    class Tagged(pydantic.BaseModel):
        tags: set[str]

    llm, quote = start(checkpoint()), tiny.tokenizer().convert_tokens_to_ids("<0x22>")
    form = {"json": File.model_json_schema()}
    outputs = ask(llm, structured_outputs=form, temperature=1, n=4, logit_bias={quote: 9}).outputs
    assert [File.model_validate_json(output.text).id.version for output in outputs] == [4] * 4
    message = ask(llm, structured_outputs={"json": Tagged.model_json_schema()}).error.message
    assert "uniqueItems" in message and "#/properties/tags" in message and "%" not in message


LENIENT = {"not": DIGIT, "x-guidance": {"lenient": True}}
BAD = [
    ({"structured_outputs": {"json": {"type": "banana"}}}, "invalid_grammar", "banana"),
    ({"structured_outputs": {"json": {"$ref": "#/nowhere"}}}, "invalid_grammar", "nowhere"),
    ({"structured_outputs": {"json": {"not": DIGIT}}}, "invalid_grammar", "not"),
    ({"structured_outputs": {"json": DIGIT | {"minimum": 10}}}, "invalid_grammar", "minimum"),
    ({"structured_outputs": {"json": "{"}}, "invalid_request", "not JSON"),
    ({"structured_outputs": {"json": {"const": 2**60 + 1}}}, "invalid_grammar", "too large"),
    ({"structured_outputs": {"json": LENIENT}}, "invalid_grammar", "not"),
    ({"structured_outputs": {"json": {"$ref": "#"}}}, "invalid_grammar", "cannot be used"),
    ({"structured_outputs": {"regex": "(a"}}, "invalid_grammar", "regex"),
    ({"structured_outputs": {"choice": []}}, "invalid_request", "list of strings"),
    ({"structured_outputs": {"structural_tag": "a"}}, "unsupported", "structural_tag"),
    ({"structured_outputs": {"grammar": "root ::= missing"}}, "invalid_grammar", "missing"),
    ({"structured_outputs": {"grammar": "start: missing"}}, "invalid_grammar", "missing"),
    ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "invalid_request", "exactly one"),
    ({"structured_outputs": {"regex": "a"}, "ignore_eos": True}, "unsupported", "ignore_eos"),
    ({"response_format": {"type": "xml"}}, "invalid_request", "xml"),
    ({"response_format": {"type": "json_schema"}}, "invalid_request", "json_schema"),
]


def test_a_bad_grammar_fails_only_its_line(run):
    good = {"structured_outputs": {"choice": ["7"]}}
    status, (*bad, last), _ = run([{"prompt": "a"} | fields for fields, *_ in [*BAD, [good]]])
    assert status == 3 and last["outputs"] == [{"text": "7", "finish_reason": "stop"}]
    for result, (_, code, word) in zip(bad, BAD, strict=True):
        assert result["error"]["code"] == code and word in result["error"]["message"], result
        assert "start:" not in result["error"]["message"]


def test_a_grammar_that_fails_midway_fails_only_its_line(checkpoint, monkeypatch):
    from batchgen.frontend.grammar import compiler as grammars

    monkeypatch.setattr(
        grammars, "_LIMITS", grammars.llguidance.LLParserLimits(max_lexer_states=30)
    )
    forms = [{"regex": "[a-c]{200}"}, {"regex": "a"}]
    params = [SamplingParams(structured_outputs=form) for form in forms]
    failed, fine = generate(start(checkpoint()), ["a", "a"], params)
    assert "the grammar cannot be followed" in failed.error.message and fine.outputs[0].text == "a"


def test_flags(run, tmp_path):
    (tmp_path / "schema.json").write_text('{"const": 1}')
    hello = {"messages": [{"role": "user", "content": "hi"}]}
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": 3}}}
    lines = [
        {"prompt": "a"},
        {"prompt": "a", "structured_outputs": {"regex": "2"}},
        {"custom_id": "c", "body": hello | {"response_format": form}},
        {
            "custom_id": "d",
            "body": hello | {"response_format": {"type": "text"}, "logprobs": False},
        },
    ]
    _, (one, two, three, free), _ = run(
        lines, "--json-schema", f"@{tmp_path}/schema.json", "--logprobs", 0
    )
    (free,) = free["response"]["body"]["choices"]
    assert free["finish_reason"] == "length" and free["logprobs"] is None
    kind = pytest.importorskip("openai").types.chat.ChatCompletion
    (choice,) = kind.model_validate(three["response"]["body"]).choices
    texts = [one["outputs"][0]["text"], two["outputs"][0]["text"], choice.message.content]
    assert texts == ["1", "2", "3"]
    for flags, word in [
        (["--json-schema", '{"type": "banana"}'], "banana"),
        (["--json-schema", "{"], "--json-schema is not JSON"),
        (["--json-schema", "@missing"], "cannot read"),
        (["--json-schema", "{}", "--response-format", '{"type": "text"}'], "only one of"),
    ]:
        status, _, err = run(None, *flags)
        assert status == 2 and word in err


def test_reordered_properties_are_another_request(run, tmp_path):
    for order in ("ab", "ba"):
        schema = record(**dict.fromkeys(order, DIGIT))
        line = {"prompt": "a", "structured_outputs": {"json": schema}, "max_tokens": 300}
        run([line], "-o", tmp_path / "out.jsonl")
        text = json.loads((tmp_path / "out.jsonl").read_text())["outputs"][0]["text"]
        assert "".join(json.loads(text)) == order


def test_the_mask_kernel(kernel_device):
    from batchgen.ops.triton_ops import TritonOps

    generator = torch.Generator().manual_seed(0)
    masks = torch.randint(-(2**31), 2**31, (2, 160), generator=generator, dtype=torch.int32)
    logits, rows = torch.zeros(3, 5200, device=kernel_device), torch.tensor([2, 0]).int()
    TritonOps(torch.float32, True).mask(
        logits[:, :5003], rows.to(kernel_device), masks.to(kernel_device)
    )
    wanted = torch.ones(3, 5200, dtype=torch.bool)
    wanted[rows, :5003] = (masks[..., None] >> torch.arange(32) & 1).flatten(1)[:, :5003].bool()
    assert torch.equal(logits.cpu() == 0, wanted)
