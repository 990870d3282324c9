"""Reasoning and tool calls, read from the replies that real chat templates write."""

import csv
import json
import random
from unittest import mock

import pytest

import scripted
from batchgen import SamplingParams
from batchgen.protocol.defaults import Defaults
from harness import generate
from scripted import parts, quick_only

PARAMETERS = {
    "type": "object",
    "properties": {
        "code": {"type": "string"},
        "days": {"type": "array", "items": {"type": "integer"}},
        "sure": {"type": "boolean"},
        "zip": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    },
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "d", "parameters": PARAMETERS}}
    for name in ("run", "run-2")
]
WITH_TOOLS = {"tools": TOOLS}
CALLS = [
    ("run", {"code": '  if a < b:\n    f("é", {})', "days": [1, 2], "sure": False, "zip": "750"}),
    ("run-2", {}),
]
SCHEMA = {"structured_outputs": {"json": {"type": "object", "required": ["sum"]}}}
# What follows the prompt before some reasoning, and what comes between that and an answer.
AROUND = {
    "qwen3": ("<think>", "</think>"),
    "qwen3-untokenised": ("<think>", "</think>"),
    "qwen3-thinking": ("", "</think>"),
    "qwen3.5": ("", "</think>"),
    "qwen3.6": ("", "</think>"),
    "nemotron3": ("", "</think>"),
    "nemotron2": ("<think>", "</think>"),
    "r1-distill": ("", "</think>"),
    "r1-distill-first": ("<think>", "</think>"),
    "mistral": ("[THINK]", "[/THINK]"),
    "gemma4": ("<|channel>thought", "<channel|>"),
    "granite3.2": ("Here is my thought process:", "Here is my response:"),
    "granite3.3": ("<think>", "</think><response>"),
    "gpt-oss": (
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant<|channel|>final<|message|>",
    ),
}


@pytest.mark.parametrize("name", quick_only(AROUND, "qwen3", "r1-distill", "granite3.3", "gpt-oss"))
def test_reasoning_with_a_schema_and_a_budget(family, name):
    model, (opening, closing) = family(name), AROUND[name]
    thought, skipped = opening + "\nxyz", "q" * len(model.ids(closing))
    cases = [
        (thought + "\n" + closing + "four", {}, {}),
        (thought + closing + '{"sum": 4}', {}, SCHEMA),
        (thought + closing + "four", {}, {"structured_outputs": {"choice": ["4"]}}),
        (thought + skipped + "four", {}, {"thinking_token_budget": 4}),
        (thought + skipped + '{"sum": 4}', {}, SCHEMA | {"thinking_token_budget": 4}),
        (opening + skipped + "four", {}, {"thinking_token_budget": 0}),
        (thought + closing + "four", {}, {"thinking_token_budget": 50}),
        (thought + "z", {}, {"max_tokens": len(model.ids(thought))}),
        (thought, {}, {}),
    ]
    results = model.results(*cases)
    found = [parts(result.outputs[0]) for result in results]
    answers = ["four", '{"sum": 4}', "4", "four", '{"sum": 4}', "four", "four"]
    assert found == [
        *(("" if i == 5 else "xyz", text, [], "stop", None) for i, text in enumerate(answers)),
        ("xyz", "", [], "length", "unfinished_reasoning"),
        ("xyz", "", [], "stop", "unfinished_reasoning"),
    ]
    marker = closing.removesuffix("<response>").split("<|start|>")[0]
    assert results[3].usage.reasoning_tokens == len(model.ids(thought + marker))
    assert results[7].usage.reasoning_tokens == results[7].usage.completion_tokens


def message(calls, thought="xyz"):
    tool_calls = [
        {"id": "a" * 9, "type": "function", "function": {"name": name, "arguments": arguments}}
        for name, arguments in calls
    ]
    thoughts = dict.fromkeys(("reasoning", "reasoning_content", "thinking"), thought)
    return {"role": "assistant", "content": "", "tool_calls": tool_calls, **thoughts}


CALLERS = ["qwen2.5", "qwen3", "qwen3-untokenised", "qwen3-thinking", "qwen3-coder", "qwen3.5"]
CALLERS += ["qwen3.6", "nemotron3", "llama3", "mistral", "gemma4", "gpt-oss"]


@pytest.mark.parametrize("name", quick_only(CALLERS, "qwen3", "qwen3.6", "mistral", "gemma4"))
def test_calls_are_read_as_the_template_writes_them(family, name):
    model, calls = family(name), CALLS[:1] if name in ("llama3", "gpt-oss") else CALLS
    reply, thought = model.written(message(calls), tools=TOOLS), "xyz" * (name in AROUND)
    short = len(model.ids(reply[: reply.index("days")]))
    cases = [(reply, WITH_TOOLS, {}), (reply, WITH_TOOLS, {"max_tokens": short})]
    cases.append((reply, WITH_TOOLS | {"tool_choice": "none"}, {}))
    if name != "gpt-oss":  # Its template puts the recipient elsewhere than the model does.
        cases.append((reply, WITH_TOOLS | {"tool_choice": "required"}, {}))
        cases.append((reply, WITH_TOOLS | {"parallel_tool_calls": False}, {}))
    whole, cut, declined, *enforced = model.outputs(*cases)
    assert parts(whole) == (thought, "", calls, "tool_calls", None)
    assert parts(cut)[2:] == ([], "length", "unparsed_tool_call")
    assert cut.reasoning == thought and "run" in cut.text and "if a < b" in cut.text
    assert declined.tool_calls is None and "if a < b" in declined.text
    for output, count in zip(enforced, (2, 1), strict=False):
        assert parts(output) == (thought, "", calls[:count], "tool_calls", None)


FRAGMENTS = [
    *("a", " ", "\n", "é", "7", "null", "True", "[1]", "\x01"),
    *"\"'\\{}],:",
    *("</tool_call>", "<tool_call>", "</parameter>", "\n</parameter>\n", "</function>", "</think>"),
    *("<tool_call|>", "[TOOL_CALLS]", "[ARGS]", "<|end|>", "<|im_start|>", "<|python_tag|>", "};"),
]  # fmt: skip
KEYS = ["city", "Content-Type", "xml:lang", "first name", "$ref.x", "naïve", "7"]


def random_argument(generator, depth=0):
    """A value and a schema that it fits."""
    kind = generator.choice(["string"] * 4 + ["integer", "number", "boolean", "array", "object"])
    if kind == "string" or depth == 2:
        text = "".join(generator.choices(FRAGMENTS, k=generator.randrange(4)))
        return text, {"type": "string"}
    if kind == "array":
        item, schema = random_argument(generator, depth + 1)
        return [item] * generator.randrange(3), {"type": "array", "items": schema}
    if kind == "object":
        return random_arguments(generator, depth + 1)
    values = {"integer": [0, -12, None], "number": [0.5, -1e-7], "boolean": [True, False]}
    value = generator.choice(values[kind])
    return value, {"anyOf": [{"type": kind}, {"type": "null"}]}


def random_arguments(generator, depth=0):
    keys = sorted(generator.sample(KEYS, generator.randrange(4)), key=str.lower)
    pairs = {key: random_argument(generator, depth) for key in keys}
    schema = {"type": "object", "properties": {key: pair[1] for key, pair in pairs.items()}}
    return {key: pair[0] for key, pair in pairs.items()}, schema


@pytest.mark.parametrize("name", quick_only(CALLERS, "qwen3", "qwen3-coder", "gemma4", "gpt-oss"))
def test_any_call_that_the_template_writes_is_read_back(family, name):
    model, generator = family(name, max_model_len=8192, kv_cache_tokens=65536), random.Random(name)
    cases, expected = [], []
    for _ in range(30):
        arguments, schema = random_arguments(generator)
        function = {"name": "run", "description": "d", "parameters": schema}
        tools = [{"type": "function", "function": function}]
        calls = [("run", arguments)] * (1 if name in ("llama3", "gpt-oss") else 2)
        cases.append((model.written(message(calls), tools=tools), {"tools": tools}, {}))
        expected.append(("xyz" * (name in AROUND), "", calls, "tool_calls", None))
    for output, wanted, case in zip(model.outputs(*cases), expected, cases, strict=True):
        assert repr(parts(output)) == repr(wanted), case[0]  # With ==, False would pass for 0.


@pytest.mark.parametrize("name", ["qwen3-coder", "gemma4"])
def test_a_grammar_does_not_alter_a_value(family, name):
    model = family(name)
    arguments = {"a": "x</parameter>\n</parameter>\ny\x01", "Content-Type": "<parameter=a>\n"}
    schema = {"type": "object", "properties": {key: {"type": "string"} for key in arguments}}
    function = {"name": "run", "description": "d", "parameters": schema}
    tools = [{"type": "function", "function": function}]
    reply = model.written(message([("run", arguments)]), tools=tools)
    (output,) = model.outputs((reply, {"tools": tools, "tool_choice": "required"}, {}))
    assert parts(output)[1:] == ("", [("run", arguments)], "tool_calls", None)


def test_an_xml_value_has_a_type_that_its_schema_allows(family):
    text, number = {"type": "string"}, {"type": "integer"}
    texts = {"type": "array", "items": text}
    cases = [
        ("2024", {"anyOf": [text, texts]}, "2024"),
        ("[1]", {"anyOf": [text, texts]}, "[1]"),
        ('["a"]', {"oneOf": [text, texts]}, ["a"]),
        ("['red', 'blue']", texts, ["red", "blue"]),
        ("{'a': None}", {"type": "object"}, {"a": None}),
        ("7", {"type": ["string", "integer"]}, 7),
        ("7.5", {"type": ["string", "integer"]}, "7.5"),
        ("true", {"anyOf": [text, number]}, "true"),
        ("7", {"enum": ["7", 8]}, "7"),
        ("7", {"allOf": [{"$ref": "#/$defs/text"}]}, "7"),
        ('"a"', text, '"a"'),
        ("NaN", {}, "NaN"),
    ]
    properties = {f"p{i}": schema for i, (_, schema, _) in enumerate(cases)}
    tool = {"name": "run", "parameters": {"properties": properties, "$defs": {"text": text}}}
    body = "".join(f"<parameter=p{i}>\n{case[0]}\n</parameter>\n" for i, case in enumerate(cases))
    (output,) = family("qwen3-coder").outputs((XML.format(body), {"tools": [tool]}, {}))
    assert repr([*output.tool_calls[0].arguments.values()]) == repr([case[2] for case in cases])


ONE = [("run", {"days": [1]})]
JSON = '{"name": "run", "arguments": {"days": [1]}}'
LLAMA = JSON.replace("arguments", "parameters")
XML = "<tool_call>\n<function=run>\n{}</function>\n</tool_call>"
DAYS = "<parameter=days>\n[1]\n</parameter>\n"
GPT_CALL = '<|channel|>commentary to=functions.run <|constrain|>json<|message|>{"days":[1]}<|call|>'
GPT_NEXT = "<|end|><|start|>assistant"
RESISTOR = '{"name": "Resistor", "parameters": {"ohms": 5}}'
UNPARSED = object()  # The reply must come back whole, as text.
SPELLINGS = {
    "qwen2.5": [
        (f"one\n<tool_call>{JSON}</tool_call>\ntwo", ("", "one\n\n\ntwo", ONE)),
        (f"<tool_call>\n{JSON}", ("", "", ONE)),
        ('<tool_call>{"name": "run", "arguments": "{\\"days\\": [1]}"}', ("", "", ONE)),
        ('<tool_call>{"name": "unheard"}</tool_call>', ("", "", [("unheard", {})])),
        (f"{JSON}\n", ("", "", ONE)),
        (f"one\n{JSON}\n</tool_call>", ("", "one", ONE)),
        (f"such as {JSON}", ("", f"such as {JSON}", [])),
        (f"<tool_call>{JSON} Done.", ("", "Done.", ONE)),
        ("  no call \n", ("", "  no call \n", [])),
        (f"a<tool_call>{JSON}</tool_call><tool_call>{{</tool_call>b", UNPARSED),
        ('<tool_call>{"name": "run", "days": [1]}</tool_call>', UNPARSED),
        ('<tool_call>{"name": "run", "arguments": {"a": NaN}}</tool_call>', UNPARSED),
        ('<tool_call>{"name": "run", "arguments": {"a": "\\ud800"}}</tool_call>', UNPARSED),
        ('<tool_call>{"name": "run", "arguments": [1]}</tool_call>', UNPARSED),
        ("<tool_call>7</tool_call>", UNPARSED),
        ("<tool_call>[]</tool_call>", UNPARSED),
    ],
    "qwen3": [
        ("<think>a<tool_call>b</think>\n\n  c", ("a<tool_call>b", "  c", [])),
        ("write <think> first", ("", "write <think> first", [])),
        ("a</think>b", ("a", "b", [])),
        (f"<think>a <tool_call> b\n<tool_call>{JSON}</tool_call>", ("a <tool_call> b", "", ONE)),
        (f"<think>a<tool_call>{JSON}</tool_call></think>", ("a", "", ONE)),
        (f"<think><tool_call>{JSON}</think>b", (f"<tool_call>{JSON}", "b", [])),
    ],
    "qwen3-coder": [
        (
            XML.format(DAYS + "<parameter=zip>None</parameter>"),
            ("", "", [("run", ONE[0][1] | {"zip": None})]),
        ),
        (XML.format("<parameter=zip>\n1\n<parameter=code>\nhello\n</parameter>\n"), UNPARSED),
        (XML.format("<parameter=zip>1<parameter=code>hello</parameter>"), UNPARSED),
        (f"so\n<function=run>\n{DAYS}</function>\n</tool_call>", ("", "so", ONE)),
        (f"<tool_call><function=run>{DAYS}</function> Done.", ("", "Done.", ONE)),
        ("<function=x>", ("", "<function=x>", [])),
        (XML.format(DAYS + "stray words\n"), UNPARSED),
        ("<tool_call>\n<function=run>\n" + DAYS, UNPARSED),
        (f"<tool_call>{JSON}</tool_call>", UNPARSED),
    ],
    "llama3": [
        (f'<|python_tag|>{{"type": "function", {LLAMA[1:]}<|eom_id|>', ("", "", ONE)),
        (f"{LLAMA}; {LLAMA}", ("", "", ONE * 2)),
        ('{"name": "Ada"}', ("", '{"name": "Ada"}', [])),
        (f"{LLAMA} Done.", ("", "Done.", ONE)),
        (RESISTOR, ("", RESISTOR, [])),
        ('<|python_tag|>search.call(query="a")', UNPARSED),
    ],
    "mistral": [
        ('[TOOL_CALLS]run{"days": [1]}', ("", "", ONE)),
        ('[THINK]a[TOOL_CALLS]run[ARGS]{"days": [1]} Done.', ("a", "Done.", ONE)),
    ],
    "gemma4": [
        ("<|tool_call>call:run{ days: [1] } Done.", ("", "Done.", ONE)),
        ("<|tool_call>call:run{code:a,days:[1]}<tool_call|>", UNPARSED),
    ],
    "mistral-v3": [(f'[TOOL_CALLS] [{JSON[:-1]}, "id": "a"}}, {JSON}]', ("", "", ONE * 2))],
    "granite3.3": [
        (f"<|tool_call|>[{JSON}]", ("", "", ONE)),
        ("<think>a</think><response>b</response>", ("a", "b", [])),
        ("<response>b</response>", ("", "<response>b</response>", [])),
    ],
    "nemotron2": [(f"<think>a</think>\n<TOOLCALL>[{JSON}]</TOOLCALL>", ("a", "", ONE))],
    "gpt-oss": [
        (GPT_CALL.replace("run ", "run<|channel|>commentary "), ("", "", ONE)),
        ("<|channel|>commentary" + GPT_CALL, ("", "", ONE)),
        (GPT_CALL + "never", ("", "", ONE)),
        (f"<|channel|>commentary<|message|>wait{GPT_NEXT}{GPT_CALL}", ("", "wait", ONE)),
        (f"<|channel|>analysis<|message|>a{GPT_NEXT}" * 2 + GPT_CALL, ("a\na", "", ONE)),
        ("<|channel|>final <|constrain|>json<|message|>{}", ("", "{}", [])),
        ('<|channel|>analysis to=browser.search<|message|>{"q": 1}', UNPARSED),
    ],
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_other_spellings_and_faults(family, name):
    outputs = family(name).outputs(*((reply, WITH_TOOLS, {}) for reply, _ in SPELLINGS[name]))
    for output, (reply, wanted) in zip(outputs, SPELLINGS[name], strict=True):
        if wanted is UNPARSED:
            assert parts(output) == ("", reply, [], "stop", "unparsed_tool_call")
        else:
            assert parts(output) == (*wanted, "tool_calls" if wanted[2] else "stop", None)


def test_a_marker_that_is_spelt_out_is_text(family):
    model = family("qwen3")
    first, second = "<think>a</thi", "nk>b</think><tool_"
    script = model.ids(first) + model.ids(second) + model.ids("call>c")
    budget = {"thinking_token_budget": 99}
    for output in model.outputs((script, WITH_TOOLS, {}), (script, WITH_TOOLS, budget)):
        assert parts(output) == ("a</think>b", "<tool_call>c", [], "stop", None)


@pytest.mark.parametrize("name", ["qwen3-thinking", "qwen3.6", "nemotron2"])
def test_an_enforced_call_may_end_the_reasoning(family, name):
    call = {
        "qwen3-thinking": f"<tool_call>\n{JSON}\n</tool_call>",
        "qwen3.6": XML.format(DAYS),
        "nemotron2": f"<TOOLCALL>[{JSON}]</TOOLCALL>",
    }[name]
    opening, closing = AROUND[name]
    required, single = {"tool_choice": "required"}, {"parallel_tool_calls": False}
    mention = f"use {call[:11]} tags"
    outputs = family(name).outputs(
        (f"{opening}a{call}", WITH_TOOLS | required, {}),
        (f"{opening}a\n{call}", WITH_TOOLS | single, {}),
        (f"{opening}{mention}{closing}b", WITH_TOOLS | single, {}),
    )
    called = ("a", "", ONE, "tool_calls", None)
    assert [*map(parts, outputs)] == [called, called, (mention, "b", [], "stop", None)]


def test_reasoning_is_split_wherever_a_reply_can_have_any(family):
    reply, off = "<think>a</think>b", {"chat_template_kwargs": {"enable_thinking": False}}
    prompts = [{}, "<|im_start|>assistant\n", off]
    cases = [(reply, prompt, {}) for prompt in prompts] + [("b", "What is the <think> tag?", {})]
    found = [parts(output)[:2] for output in family("qwen3").outputs(*cases)]
    assert found == [("a", "b"), ("a", "b"), ("", reply), ("", "b")]
    assert parts(family("qwen2.5").outputs((reply, {}, {}))[0])[:2] == (None, reply)

    model, reply = family("gpt-oss"), "{}Add.{}{{}}".format(*AROUND["gpt-oss"])
    cases = [(reply, prompt, {}) for prompt in ({}, "<|start|>assistant", "Once")]
    chat, rendered, raw = (parts(output)[:2] for output in model.outputs(*cases))
    assert chat == rendered == ("Add.", "{}") and raw == (None, "analysisAdd.assistantfinal{}")


def test_a_job_that_an_earlier_release_began_keeps_its_behaviour(family):
    earlier = Defaults(split_reasoning=False)
    with mock.patch.object(Defaults, "__init__", lambda self: vars(self).update(vars(earlier))):
        model = family("qwen3-thinking")
    outputs = model.outputs(
        ("a</think>b", {}, {}),
        ('{"sum": 4}', {}, SCHEMA),
        ("a</think>b", WITH_TOOLS, {}),
        ("ab</think>b", WITH_TOOLS, {"stop": "b"}),
    )
    found = [parts(output)[:2] for output in outputs]
    assert found == [(None, "a</think>b"), (None, '{"sum": 4}'), ("a", "b"), ("a", "")]
    choices = SamplingParams(score_choices=["a", "b"])
    (scored,) = generate(model.llm, [{"messages": scripted.QUESTION}], choices)
    assert scored.prompt.endswith("<think>\n")


def test_none_leaves_text_as_it_is(family):
    reply, call = "<think>a</think>", f"<tool_call>{JSON}</tool_call>"
    (output,) = family("qwen3", reasoning_parser="none").outputs((reply + call, WITH_TOOLS, {}))
    assert parts(output) == (None, reply, ONE, "tool_calls", None)
    (output,) = family("qwen3", tool_call_parser="none").outputs((reply + call, WITH_TOOLS, {}))
    assert parts(output) == ("a", call, [], "stop", None)


def test_a_schema_waits_for_reasoning_that_is_not_split(family):
    reply = 'a</think>{"sum": 4}'
    (output,) = family("qwen3-thinking", reasoning_parser="none").outputs((reply, {}, SCHEMA))
    assert parts(output)[:2] == (None, reply)


@pytest.mark.parametrize("name", quick_only(AROUND, "qwen3", "r1-distill", "gpt-oss"))
def test_stop_strings_apply_to_the_answer(family, name):
    opening, closing = AROUND[name]
    reply = f"{opening}\nx.\ny\n{closing}" + "\n\n" * (name != "gpt-oss") + "four. So\nfive"
    outputs = family(name).outputs(*((reply, {}, {"stop": stop}) for stop in (".", "\n", "i")))
    assert [parts(output) for output in outputs] == [
        ("x.\ny", text, [], "stop", None) for text in ("four", "four. So", "four. So\nf")
    ]
    assert outputs[0].token_ids[-1] == family(name).ids(".")[0]


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("qwen3", "assistant\n<think>\n\n</think>\n\n"),
        ("qwen3.5", "assistant\n<think>\n\n</think>\n\n"),
        ("gpt-oss", "<|start|>assistant<|channel|>final<|message|>"),
        ("mistral", "hi[/INST]"),
    ],
)
def test_choices_are_scored_where_the_answer_begins(family, name, ending):
    llm, words = family(name).llm, ["yes", "no"]
    (result,) = generate(
        llm, [{"messages": scripted.QUESTION}], SamplingParams(score_choices=words)
    )
    assert result.prompt.endswith(ending)
    prompt = llm.get_tokenizer().encode(result.prompt, add_special_tokens=False)
    assert result.prompt_token_ids == prompt
    params = [SamplingParams(score_continuation=family(name).ids(word)) for word in words]
    scores = [one.score.logprob for one in generate(llm, [prompt] * 2, params)]
    assert [choice.logprob for choice in result.choices] == scores


def test_where_the_prompt_leaves_the_reasoning(family):
    def continued(text):
        last = {"role": "assistant", "content": text, "prefix": True}
        return {"messages": [*scripted.QUESTION, last]}

    choice = {"structured_outputs": {"choice": ["a", "b"]}}
    prompts = [
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"messages": [{"role": "user", "content": "use <think>"}]},
        "<|im_start|>assistant\n<think>\nwell, " + "so " * 20,
        continued("it is "),
    ]
    replies = ["a<think>", "a</think>b", "a</think>b", "a<think>"]
    cases = [(reply, prompt, choice) for reply, prompt in zip(replies, prompts, strict=True)]
    outputs = family("qwen3").outputs(*cases)
    assert [parts(output)[:2] for output in outputs] == [
        ("", "a"),
        ("", "a"),
        ("a", "b"),
        ("", "a"),
    ]


def test_reasoning_cannot_end_a_reply_that_owes_an_answer(family):
    model = family("qwen3-thinking")
    (output,) = model.outputs(("a<|im_end|>", {}, SCHEMA | {"max_tokens": 6}))
    assert output.finish_reason == "length" and len(output.token_ids) == 6


def test_stops_cut_a_split_reply(family):
    model, reply = family("mistral"), "[THINK]ab[/THINK]cd[INST]ef"
    settings = [
        dict(stop="d"),
        dict(stop="b[/THINK]"),
        dict(stop="[INST]e"),
        dict(skip_special_tokens=False),
    ]
    outputs = model.outputs(*((reply, {}, one) for one in settings))
    assert [(o.reasoning, o.text, o.warning) for o in outputs] == [
        ("ab", "c", None),
        ("a", "", "unfinished_reasoning"),
        ("ab", "cd", None),
        ("ab", "cd[INST]ef", None),
    ]


def test_a_models_own_template_reads_an_unlisted_format(tmp_path):
    own = {
        "start_anchor": "<|im_start|>assistant\n",
        "fields": {
            "thinking": {"open": "(hm ", "close": ")"},
            "content": {"open": "say ", "close": "<|im_end|>"},
            "tool_calls": {
                "open_pattern": r"do (?P<name>\w+)",
                "close": ";",
                "content": "kv-lines",
                "repeats": True,
                "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
            },
        },
    }
    template = "{{ tools | tojson }}{{ messages[0].content }}<|im_start|>assistant\n{{ '' }}"
    folder = scripted.save("qwen2.5", tmp_path, own)
    model = scripted.Scripted("qwen2.5", folder, chat_template=template)
    replies = ["(hm a)do run days: [1];", "(hm a)oh say b", "(hm a", "do run days: [1]"]
    cases = [(reply, WITH_TOOLS, {}) for reply in replies[:3]]
    cases.append((replies[3], WITH_TOOLS, {"max_tokens": len(model.ids(replies[3]))}))
    cases.append(("(hmxyqsay c", WITH_TOOLS, {"thinking_token_budget": 2}))
    *outputs, budgeted = model.outputs(*cases)
    assert [*map(parts, outputs)] == [
        ("a", "", ONE, "tool_calls", None),
        ("a", "oh\nb", [], "stop", None),
        ("a", "", [], "stop", "unfinished_reasoning"),
        ("", replies[3], [], "length", "unparsed_tool_call"),
    ]
    assert budgeted.token_ids == model.ids("(hmxy)say c<|im_end|>")


def test_what_cannot_be_honoured_is_named(family):
    template = "{{ tools | tojson }}{{ messages[0].content }}:"
    model = family("qwen2.5", chat_template=template)
    free, required, budget = model.results(
        ("a", WITH_TOOLS, {}),
        ("a", WITH_TOOLS | {"tool_choice": "required"}, {}),
        ("a", {}, {"thinking_token_budget": 5}),
    )
    assert "--tool-call-parser none" in free.error.message
    unread = family("qwen2.5", chat_template=template, tool_call_parser="none")
    assert unread.outputs(("a", WITH_TOOLS, {}))[0].text == "a"
    assert "--tool-call-parser" in required.error.message
    assert "--reasoning-parser" in budget.error.message

    own = {"chat_template": template + "<think>"}  # A call's own template shows the format too.
    assert model.outputs(("xy", own, {"thinking_token_budget": 1}))[0].reasoning == "x"

    named = family(
        "qwen2.5", chat_template=template, reasoning_parser="qwen3", tool_call_parser="hermes"
    )
    (output,) = named.outputs((f"<think>a</think><tool_call>{JSON}", WITH_TOOLS, {}))
    assert parts(output)[:3] == ("a", "", ONE)
    with pytest.raises(ValueError, match=r"--reasoning-parser must be one of .*deepseek_r1"):
        family("qwen3", reasoning_parser="r1")


def test_openai_lines_and_tables_have_the_answer_alone(run, tmp_path):
    folder = scripted.save("qwen3-thinking", tmp_path / "model")
    body = {"messages": scripted.QUESTION, "structured_outputs": {"regex": "[0-9]"}}
    flags = ["--model", folder, "--thinking-token-budget", 3, "--max-tokens", 20]
    flags += ["--temperature", 0]
    _, (line,), _ = run([{"custom_id": "a", "body": body}], *flags)
    answer = line["response"]["body"]["choices"][0]["message"]
    assert answer["content"].isdigit() and answer["reasoning"]
    assert run([body], *flags, "-o", tmp_path / "out.csv")[0] == 0
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        (row,) = csv.DictReader(file)
    assert row["response"] == answer["content"] and row["reasoning"]


def test_flags_and_result_lines(run, tmp_path):
    folder = scripted.save("qwen3-thinking", tmp_path / "model")
    line = {"messages": scripted.QUESTION, "structured_outputs": {"choice": ["yes"]}}
    tool = {"name": "f", "parameters": {"properties": {"a": {"const": 1}}, "required": ["a"]}}
    call = {"messages": scripted.QUESTION, "tools": [tool], "tool_choice": "required"}
    lines = [line | {"note": "mine"}, call | {"parallel_tool_calls": False}]
    flags = ["--model", folder, "--max-tokens", 300]
    flags += [
        "--enable-auto-tool-choice",
        "--thinking-token-budget",
        0,
        "-o",
        tmp_path / "out.jsonl",
    ]
    for _ in range(2):  # The second time, the first lines come from the journal.
        assert run(lines, *flags)[0] == 0
        first, second, *_ = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
        assert first["outputs"] == [{"text": "yes", "finish_reason": "stop", "reasoning": ""}]
        assert first["metadata"] == {"note": "mine"}
        assert first["usage"]["reasoning_tokens"] == 1
        assert second["outputs"][0]["tool_calls"] == [{"name": "f", "arguments": {"a": 1}}]
        assert second["outputs"][0]["finish_reason"] == "tool_calls"
        lines.append(line)
    status, _, err = run(lines, *flags, "--reasoning-parser", "none")
    assert status == 1 and "--reasoning-parser" in err
    _, (cut,), err = run([line], "--model", folder, "--max-tokens", 9)
    assert cut["outputs"][0]["warning"] == "unfinished_reasoning"
    assert "1 output with unfinished reasoning: raise --max-tokens" in err
