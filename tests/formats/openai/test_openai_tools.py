"""Function calls, reasoning and /v1/responses, judged by the `openai` package's own types."""

import json

import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

import scripted
from harness import program

CHAT, RESPONSES = "/v1/chat/completions", "/v1/responses"
SCHEMA = {
    "type": "object",
    "properties": {"a": {"const": "é"}},
    "required": ["a"],
    "additionalProperties": False,
}
FUNCTION = {"name": "f", "description": "d", "parameters": SCHEMA}
HELLO = [{"role": "user", "content": "ab"}]


def lines(*bodies):
    return [
        {"custom_id": f"r{i}", "method": "POST", "url": RESPONSES if "input" in body else CHAT}
        | {"body": body}
        for i, body in enumerate(bodies)
    ]


def validated(result):
    assert result["error"] is None, result["error"]
    body = result["response"]["body"]
    kind = Response if body["object"] == "response" else ChatCompletion
    return kind.model_validate(body, strict=True)


def with_function(messages, function, **fields):
    """The same request, for each of the two endpoints."""
    return [
        {"messages": messages, "tools": [{"type": "function", "function": function}], **fields},
        {"input": messages, "tools": [{"type": "function", **function}], **fields},
    ]


def second_turns(bodies, chat, response, returned):
    """Built from the replies, as a program that uses OpenAI's client builds them."""
    message, call = chat.choices[0].message, response.output[-1]
    said = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": returned}
    item = {"type": "function_call_output", "call_id": call.call_id, "output": returned}
    items = [one.model_dump() for one in response.output]
    return [
        bodies[0] | {"messages": [*bodies[0]["messages"], message.model_dump(), said]},
        bodies[1] | {"input": [*bodies[1]["input"], *items, item]},
    ]


@pytest.mark.parametrize("name", ["qwen3-thinking", "gpt-oss"])
def test_a_call_and_its_reasoning_go_into_the_next_turn(run, cli, tmp_path, name):
    model = scripted.save(name, tmp_path / "model")
    tokenizer = scripted.tiny.tokenizer().from_pretrained(model)
    liked = {"Q": 30, "a": 20}  # It opens an analysis, and thinks in Qs until its budget is spent.
    bias = {tokenizer.encode("</s>" + text)[-1]: amount for text, amount in liked.items()}
    fields = dict(tool_choice="required", parallel_tool_calls=False, thinking_token_budget=3)
    bodies = with_function(HELLO, FUNCTION, temperature=0, logit_bias=bias, **fields)
    flags = ("--model", model, "--max-tokens", 300)
    chat, response = map(validated, run(lines(*bodies), *flags)[1])

    (choice,), (thought, item) = chat.choices, response.output
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert (call.function.name, call.function.arguments) == ("f", '{"a": "é"}')
    assert (item.name, item.arguments, response.status) == ("f", '{"a": "é"}', "completed")
    assert choice.message.reasoning == thought.content[0].text != ""
    counted = chat.usage.completion_tokens_details.reasoning_tokens
    assert counted == response.usage.output_tokens_details.reasoning_tokens > 3

    choice.message.reasoning = thought.content[0].text = "QthoughtQ"
    turns = lines(*second_turns(bodies, chat, response, "QresultQ"))
    (tmp_path / "next").write_text("".join(json.dumps(line) + "\n" for line in turns))
    one, other = (cli("check", tmp_path / "next", *flags, "--show-prompt", n)[1] for n in (1, 2))
    assert one == other and one.index("QthoughtQ") < one.rindex("é") < one.index("QresultQ")


def test_a_response_says_what_a_chat_says(run):
    form = {"name": "n", "schema": SCHEMA, "strict": True}
    parts = [{"type": "input_text", "text": "ab"}]
    system = [{"role": "system", "content": "c\n\nd"}]
    pairs = [
        (dict(input="ab", max_output_tokens=3), dict(messages=HELLO, max_tokens=3)),
        (
            dict(
                instructions="c",
                input=[{"role": "developer", "content": "d"}, {"role": "user", "content": parts}],
            ),
            dict(messages=system + HELLO),
        ),
        (
            dict(input="ab", text={"format": {"type": "json_schema", **form}}),
            dict(messages=HELLO, response_format={"type": "json_schema", "json_schema": form}),
        ),
        (
            dict(input="ab", top_logprobs=2, store=False, metadata={"k": "v"}),
            dict(messages=HELLO, logprobs=True, top_logprobs=2),
        ),
    ]
    bodies = [body | {"temperature": 0} for pair in pairs for body in pair]
    found = [*map(validated, run(lines(*bodies), "--max-tokens", 150)[1])]
    for response, chat in zip(found[::2], found[1::2], strict=True):
        (choice,), (part,) = chat.choices, response.output[0].content
        assert part.text == choice.message.content and not response.model_extra
        assert response.usage.input_tokens == chat.usage.prompt_tokens
        assert (response.status == "incomplete") == (choice.finish_reason == "length")
        wanted = choice.logprobs.content if choice.logprobs else []
        assert [one.logprob for one in part.logprobs or ()] == [one.logprob for one in wanted]
    assert found[0].incomplete_details.reason == "max_output_tokens"
    assert json.loads(found[4].output_text) == {"a": "é"} and found[6].metadata == {"k": "v"}


def test_what_a_response_cannot_honour_is_named(run):
    picture = [{"role": "user", "content": [{"type": "input_image", "file_id": "x"}]}]
    cases = {
        "file_id": dict(input=picture),
        "item_reference": dict(input=[{"type": "item_reference", "id": "x"}]),
        "input is empty": dict(input=[]),
        "previous_response_id": dict(previous_response_id="x"),
        "--truncate": dict(truncation="auto"),
        "web_search": dict(tools=[{"type": "web_search"}]),
        "file_search_call.results": dict(include=["file_search_call.results"]),
        "needs schema": dict(text={"format": {"type": "json_schema", "name": "n"}}),
        "surrogate": dict(metadata={"k": "\ud800"}),
        "n must be 1": dict(n=2),
        "max_tokens clashes": dict(max_tokens=1, max_output_tokens=2),
    }
    status, results, _ = run(lines(*({"input": "ab"} | body for body in cases.values())))
    assert status == 3
    for cause, result in zip(cases, results, strict=True):
        assert cause in result["error"]["message"] and result["response"]["status_code"] == 400


@pytest.mark.slow
def test_two_turns_on_granites_real_weights():
    def ran(bodies):
        flags = ("--model", "ibm-granite/granite-4.0-350m", "--temperature", 0, "--max-tokens", 48)
        batch = "".join(json.dumps(line) + "\n" for line in lines(*bodies))
        out, err = program("run", *flags).communicate(batch)
        assert out, err
        return [validated(json.loads(line)) for line in out.splitlines()]

    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    function = {"name": "get_weather", "description": "A city's weather.", "parameters": city}
    degrees = {"Oslo": "-7", "Lima": "23"}
    first = [
        with_function([{"role": "user", "content": f"What is the weather in {name}?"}], function)
        for name in degrees
    ]
    replies, second = iter(ran([body for bodies in first for body in bodies])), []
    for bodies, (name, number) in zip(first, degrees.items(), strict=True):
        chat, response = next(replies), next(replies)
        for call in (chat.choices[0].message.tool_calls[0].function, *response.output):
            assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": name})
        second += second_turns(bodies, chat, response, f'{{"celsius": {number}}}')
    answers = iter(ran(second))
    for number in degrees.values():
        (choice,), response = next(answers).choices, next(answers)
        assert choice.finish_reason == "stop" and not choice.message.tool_calls
        assert number in choice.message.content and response.output_text == choice.message.content
