"""Reasoning and tool calls, read from the replies that real chat templates write."""

import json

import pytest

import scripted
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
    model, (opening, closing) = family(name, reasoning_parser="auto"), AROUND[name]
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


ONE = [("run", {"days": [1]})]
JSON = '{"name": "run", "arguments": {"days": [1]}}'
LLAMA = JSON.replace("arguments", "parameters")
XML = "<tool_call>\n<function=run>\n{}</function>\n</tool_call>"
DAYS = "<parameter=days>\n[1]\n</parameter>\n"
GPT_CALL = '<|channel|>commentary to=functions.run <|constrain|>json<|message|>{"days":[1]}<|call|>'
GPT_NEXT = "<|end|><|start|>assistant"
UNPARSED = object()  # The reply must come back whole, as text.
SPELLINGS = {
    "qwen2.5": [
        (f"one\n<tool_call>{JSON}</tool_call>\ntwo", ("", "one\n\n\ntwo", ONE)),
        (f"<tool_call>\n{JSON}", ("", "", ONE)),
        ('<tool_call>{"name": "run", "arguments": "{\\"days\\": [1]}"}', ("", "", ONE)),
        ('<tool_call>{"name": "unheard"}</tool_call>', ("", "", [("unheard", {})])),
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
    ],
    "qwen3-coder": [
        (
            XML.format(DAYS + "<parameter=zip>None</parameter>"),
            ("", "", [("run", ONE[0][1] | {"zip": None})]),
        ),
        (XML.format(DAYS + "stray words\n"), UNPARSED),
        ("<tool_call>\n<function=run>\n" + DAYS, UNPARSED),
        (f"<tool_call>{JSON}</tool_call>", UNPARSED),
    ],
    "llama3": [
        (f'<|python_tag|>{{"type": "function", {LLAMA[1:]}<|eom_id|>', ("", "", ONE)),
        (f"{LLAMA}; {LLAMA}", ("", "", ONE * 2)),
        ('{"name": "Ada"}', ("", '{"name": "Ada"}', [])),
        ('<|python_tag|>search.call(query="a")', UNPARSED),
    ],
    "mistral-v3": [(f'[TOOL_CALLS] [{JSON[:-1]}, "id": "a"}}, {JSON}]', ("", "", ONE * 2))],
    "granite3.3": [
        (f"<|tool_call|>[{JSON}]", ("", "", ONE)),
        ("<think>a</think><response>b</response>", ("a", "b", [])),
        ("<response>b</response>", ("", "<response>b</response>", [])),
    ],
    "nemotron2": [(f"<think>a</think>\n<TOOLCALL>[{JSON}]</TOOLCALL>", ("a", "", ONE))],
    "gpt-oss": [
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


def test_the_split_is_on_only_where_it_is_new(family, caplog):
    caplog.set_level("INFO", "batchgen")
    reply = "<think>a</think>b"
    plain, tools = family("qwen3").outputs((reply, {}, {}), (reply, WITH_TOOLS, {}))
    assert (parts(plain)[:2], parts(tools)[:2]) == ((None, reply), ("a", "b"))
    assert caplog.text.count("--reasoning-parser auto") == 1

    caplog.clear()
    model, reply = family("gpt-oss"), "{}Add.{}{{}}".format(*AROUND["gpt-oss"])
    cases = [(reply, prompt, {}) for prompt in ({}, "<|start|>assistant", "Once")]
    chat, rendered, raw = (parts(output)[:2] for output in model.outputs(*cases))
    assert chat == rendered == ("Add.", "{}") and raw == (None, "analysisAdd.assistantfinal{}")
    family("qwen2.5")
    assert "--reasoning-parser" not in caplog.text


def test_none_leaves_text_as_it_is(family):
    reply, call = "<think>a</think>", f"<tool_call>{JSON}</tool_call>"
    (output,) = family("qwen3", reasoning_parser="none").outputs((reply + call, WITH_TOOLS, {}))
    assert parts(output) == (None, reply, ONE, "tool_calls", None)
    (output,) = family("qwen3", tool_call_parser="none").outputs((reply + call, WITH_TOOLS, {}))
    assert parts(output) == ("a", call, [], "stop", None)


def test_a_schema_in_open_reasoning_earns_a_warning(family, caplog):
    model = family("qwen3-thinking")
    for output in model.outputs(*[('{"sum": 4}', {}, SCHEMA)] * 2):
        assert parts(output)[:2] == (None, '{"sum": 4}')
    assert caplog.text.count("structured output is forced") == 1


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
    outputs = family("qwen3", reasoning_parser="auto").outputs(*cases)
    assert [parts(output)[:2] for output in outputs] == [
        ("", "a"),
        ("", "a"),
        ("a", "b"),
        ("", "a"),
    ]


def test_reasoning_cannot_end_a_reply_that_owes_an_answer(family):
    model = family("qwen3-thinking", reasoning_parser="auto")
    (output,) = model.outputs(("a<|im_end|>", {}, SCHEMA | {"max_tokens": 6}))
    assert output.finish_reason == "length" and len(output.token_ids) == 6


def test_stops_cut_a_split_reply(family):
    model, reply = family("mistral", reasoning_parser="auto"), "[THINK]ab[/THINK]cd[INST]ef"
    settings = [
        dict(stop="d"),
        dict(stop="b"),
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


def test_a_models_own_template_comes_first(tmp_path):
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
    model = scripted.Scripted("qwen2.5", scripted.save("qwen2.5", tmp_path, own))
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


def test_what_cannot_be_honoured_is_named(family, caplog):
    template = "{{ tools | tojson }}{{ messages[0].content }}:"
    model = family("qwen2.5", chat_template=template)
    free, required, budget = model.results(
        ("a", WITH_TOOLS, {}),
        ("a", WITH_TOOLS | {"tool_choice": "required"}, {}),
        ("a", {}, {"thinking_token_budget": 5}),
    )
    assert free.outputs[0].text == "a" and "no known format of tool calls" in caplog.text
    assert "--tool-call-parser" in required.error.message
    assert "--reasoning-parser" in budget.error.message

    own = {"chat_template": template + "<think>"}  # A call's own template shows the format too.
    assert model.outputs(("xy", own, {"thinking_token_budget": 1}))[0].text == "x</think>"

    named = family(
        "qwen2.5", chat_template=template, reasoning_parser="qwen3", tool_call_parser="hermes"
    )
    (output,) = named.outputs((f"<think>a</think><tool_call>{JSON}", WITH_TOOLS, {}))
    assert parts(output)[:3] == ("a", "", ONE)
    with pytest.raises(ValueError, match=r"--reasoning-parser must be one of .*deepseek_r1"):
        family("qwen3", reasoning_parser="r1")


def test_flags_and_result_lines(run, tmp_path):
    folder = scripted.save("qwen3-thinking", tmp_path / "model")
    line = {"messages": scripted.QUESTION, "structured_outputs": {"choice": ["yes"]}}
    tool = {"name": "f", "parameters": {"properties": {"a": {"const": 1}}, "required": ["a"]}}
    call = {"messages": scripted.QUESTION, "tools": [tool], "tool_choice": "required"}
    lines = [line | {"note": "mine"}, call | {"parallel_tool_calls": False}]
    flags = ["--model", folder, "--max-tokens", 300, "--reasoning-parser", "auto"]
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
    _, (cut,), err = run([line], "--model", folder, "--reasoning-parser", "auto")
    assert cut["outputs"][0]["warning"] == "unfinished_reasoning"
    assert "1 with unfinished_reasoning" in err
