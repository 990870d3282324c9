"""Calls that a grammar enforces. The model is random, and `jsonschema` is the judge."""

from typing import Literal

import pydantic
import pytest

import harness
from batchgen import SamplingParams
from batchgen.frontend.replies.formats import CALL_FORMATS, REASONING_FORMATS, format_of
from harness import engine_of, generate, start
from scripted import FAMILIES, QUESTION, parts, quick_only, template_of

jsonschema = pytest.importorskip("jsonschema")


class Place(pydantic.BaseModel, extra="forbid"):
    floor: int = pydantic.Field(ge=0, le=9)
    within: "Place | None" = None


class Booking(pydantic.BaseModel):
    place: Place
    meal: Literal["lunch", "7", "thé"]
    note: str | None = pydantic.Field(max_length=4)
    code: str = pydantic.Field(pattern="^[0-9]{3}$")


WORD = {"type": "string", "minLength": 1, "maxLength": 3}
PARAMETERS = {
    "book": Booking.model_json_schema(),
    "book.all": {
        "type": "object",
        "properties": {
            "first-names": {"type": "array", "items": WORD, "minItems": 1, "maxItems": 2},
            "sure": {"type": "boolean"},
            "either": {"anyOf": [WORD, {"enum": [1, 2]}]},
            "day": {"type": "string", "format": "date"},
        },
        "required": ["first-names", "either"],
    },
    "ping": {"type": "object", "properties": {}},
}


NOTATIONS = ["qwen3.6", "gemma4", "gpt-oss", "qwen3", "qwen3-untokenised", "llama3", "mistral"]
NOTATIONS += ["mistral-v3", "granite3.3", "nemotron2"]


def tools_of(parameters):
    functions = ({"name": k, "description": "d", "parameters": v} for k, v in parameters.items())
    return [{"type": "function", "function": function} for function in functions]


def assert_fit(output, parameters):
    assert output.finish_reason == "tool_calls" and output.warning is None, output
    for call in output.tool_calls:
        checker = jsonschema.FormatChecker()
        jsonschema.validate(call.arguments, parameters[call.name], format_checker=checker)


@pytest.mark.parametrize("name", quick_only(NOTATIONS, "gemma4"))
def test_every_call_that_ends_fits_its_schema(family, name):
    model, chat = family(name), {"messages": QUESTION, "tools": tools_of(PARAMETERS)}
    spaces = model.tokenizer.convert_tokens_to_ids(["▁", "<0x20>", "<0x0A>", "<0x0D>", "<0x09>"])
    budget = {"thinking_token_budget": 3} if name not in ("llama3", "mistral-v3") else {}
    params = SamplingParams(
        temperature=1, n=8, max_tokens=220, logit_bias=dict.fromkeys(spaces, -8), **budget
    )
    prompts = [chat | {"tool_choice": {"name": named}} for named in PARAMETERS]
    *named, required = generate(model.llm, [*prompts, chat | {"tool_choice": "required"}], params)
    for result, wanted in zip([*named, required], [*PARAMETERS, None], strict=True):
        ended = [output for output in result.outputs if output.finish_reason != "length"]
        assert len(ended) >= 3, result.error
        for output in ended:
            assert_fit(output, PARAMETERS)
            assert output.text == ""
            assert wanted is None or [call.name for call in output.tool_calls] == [wanted]


PING = {
    "qwen3": '<tool_call>\n{"name": "ping", "arguments": {}}\n</tool_call>',
    "qwen3-untokenised": '<tool_call>\n{"name": "ping", "arguments": {}}\n</tool_call>',
    "llama3": '{"name": "ping", "parameters": {}}',
    "gpt-oss": "<|channel|>commentary to=functions.ping <|constrain|>json<|message|>{}<|call|>",
}


@pytest.mark.parametrize("name", PING)
def test_the_model_may_still_choose_to_answer(family, name):
    """A strict function, and a schema beside tools, restrict calls but do not force one."""
    model, (tool,) = family(name), tools_of({"ping": PARAMETERS["ping"]})
    strict = {"tools": [tool | {"function": tool["function"] | {"strict": True}}]}
    header = "<|channel|>final<|message|>" * (name == "gpt-oss")
    before, schema = "" if header else "so\n", {"response_format": {"type": "json_object"}}
    outputs = model.outputs(
        (header + "a <b", strict, {}),
        (before + PING[name].replace("ping", "pong"), strict, {}),
        (header + '{"name": "Ada"}', {"tools": [tool]}, schema),
        (PING[name], {"tools": [tool]}, schema),
    )
    called = [("ping", {})], "tool_calls", None
    assert [parts(output)[1:] for output in outputs] == [
        ("a <b", [], "stop", None),
        (before.strip(), *called),
        ('{"name": "Ada"}', [], "stop", None),
        ("", *called),
    ]


def test_a_schema_that_cannot_be_enforced_names_its_function(family):
    cases = [
        ({"properties": {"a": {"not": {}}}}, ["'f'", "not", "#/properties/a"]),
        ({"properties": 7}, ["'f'", "properties"]),
        ({"properties": {}, "minProperties": 1}, ["'f'", "XML", "minProperties"]),
        ({"properties": {"a": {"minProperties": 2}}}, ["'f'", "twice", "#/properties/a"]),
    ]
    prompts = [
        {"messages": QUESTION, "tools": tools_of({"f": schema}), "tool_choice": "required"}
        for schema, _ in cases
    ]
    results = generate(family("qwen3.6").llm, prompts, SamplingParams(max_tokens=1))
    for result, (_, words) in zip(results, cases, strict=True):
        message = result.error.message.replace('"', "'")
        assert result.error.code == "invalid_grammar" and all(w in message for w in words), message


@pytest.mark.parametrize("where", ["cpu", harness.ON_GPU])
@pytest.mark.parametrize("name", quick_only(FAMILIES, "gpt-oss"))
def test_the_same_bytes_in_any_batch(family, name, where):
    """Some reason until their budget is spent, some close it themselves, and some are free."""
    real = template_of(name)
    reasoning, calls = (format_of(known, real, None) for known in (REASONING_FORMATS, CALL_FORMATS))
    # The real template shows the formats from inside a comment. Its prompts would be long.
    template = "{# " + real.replace("#}", "") + " #}{{ messages[0].content }}{{ tools or '' }}"
    template += reasoning.opening if reasoning else ""
    tools = {"tools": tools_of({"f": {"properties": {"a": WORD}}}), "tool_choice": "required"}

    def budget(tokens):
        return {"thinking_token_budget": tokens} if reasoning else {}

    styles = [
        ({}, budget(20)),
        ({}, budget(12) | dict(response_format={"type": "json_object"})),
        (tools if calls else {}, budget(15)),
        ({}, dict(allowed_token_ids=[*range(260, 280)])),
        ({}, {}),
    ] * 2
    prompts = [
        {"messages": [{"role": "user", "content": letter * 40}]} | options
        for letter, (options, _) in zip("efghijklmn", styles, strict=True)
    ]
    params = [SamplingParams(temperature=1, max_tokens=50, logprobs=0, **s) for _, s in styles]
    found = []
    for options in (dict(), dict(max_num_seqs=3), dict(kv_cache_tokens=384)):
        llm = family(
            name, where=where, chat_template=template, reasoning_parser="auto", **options
        ).llm
        engine_of(llm).scheduler.horizon = 0
        found.append(generate(llm, prompts, params))
    assert engine_of(llm).scheduler.preemptions and not any(r.error for r in found[0])
    assert found[0] == found[1] == found[2]
    assert bool(found[0][2].usage.reasoning_tokens) == bool(reasoning)


@pytest.mark.slow
def test_on_granites_real_weights(record_property):
    parameters = {
        "get_weather": {
            "type": "object",
            "properties": {"city": {"type": "string"}, "unit": {"enum": ["C", "F"]}},
            "required": ["city", "unit"],
        },
        "add": {
            "type": "object",
            "properties": {"terms": {"type": "array", "items": {"type": "integer"}, "minItems": 2}},
            "required": ["terms"],
        },
    }
    questions = ["Is it cold in Oslo?", "What is 17 plus 25?", "Tell me a joke.", "Hello!"]
    results = start("ibm-granite/granite-4.0-350m").chat(
        [[{"role": "user", "content": question}] for question in questions],
        SamplingParams(temperature=1, n=28, max_tokens=48),
        tools=tools_of(parameters),
        tool_choice="required",
        use_tqdm=False,
    )
    ended = [o for result in results for o in result.outputs if o.finish_reason != "length"]
    record_property("ended", len(ended))
    assert len(ended) >= 100
    for output in ended:
        assert_fit(output, parameters)
    assert {"terms": [17, 25]} in [o.tool_calls[0].arguments for o in ended]
