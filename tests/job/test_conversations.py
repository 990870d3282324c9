"""A conversation gives one prompt, wherever it comes from."""

import csv
import io
import json

import numpy as np
import pytest

import tiny
from batchgen import SamplingParams
from harness import start

TOKENIZER = tiny.tokenizer()
TEMPLATE = (
    "{# <tool_call> #}"  # This shows the format of calls.
    "{% if tools %}{{ tools | map(attribute='function') | list | tojson }}{% endif %}"
    "{% for m in messages if m.role in ('system', 'user', 'assistant', 'tool') %}"
    "[{{ m.role }}]{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{{ mood }}{{ reasoning_effort }}{% endif %}"
)
FLAGS = ("--chat-template", TEMPLATE, "--return-token-ids", "--max-tokens", 1)
F, G = ({"name": name, "parameters": {"properties": {name: True}}} for name in "fg")
TOOLS = [{"type": "function", "function": F}]
HELLO = [{"role": "user", "content": "ab"}]


def history(arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    asked = {"role": "assistant", "content": None, "tool_calls": [call]}
    return [*HELLO, asked, {"role": "tool", "content": "1"}]


ASKED = "[user]ab[assistant]"
OFFERED = json.dumps([F])
ANSWERED = ASKED + '{"name": "f", "arguments": {"a": 1}}[tool]1[assistant]'


def text_of(ids):
    return TOKENIZER.decode(ids)


def prompts(results):
    return [
        r["error"]["message"] if r["error"] else text_of(r["prompt_token_ids"]) for r in results
    ]


def test_the_forms_of_a_line(run):
    sharegpt = [{"from": "human", "value": "ab"}]
    factory = [
        {"from": "function_call", "value": '{"name": "f", "arguments": {"a": 1}}'},
        {"from": "observation", "value": "1"},
    ]
    legacy = {"role": "assistant", "function_call": {"name": "f", "arguments": '{"a":1}'}}
    own = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"a": 1}}]}
    cases = [
        ({"conversations": sharegpt}, ASKED),
        ({"prompt": HELLO}, ASKED),
        ({"messages": [{"role": " User", "content": "ab", "tool_calls": []}]}, ASKED),
        ({"messages": history({"a": 1})}, ANSWERED),
        ({"messages": history('{"a":1}')}, ANSWERED),
        ({"messages": [*HELLO, legacy, {"role": "function", "content": 1}]}, ANSWERED),
        ({"messages": [*HELLO, own, {"role": "tool", "content": "1"}]}, ANSWERED),
        ({"conversations": sharegpt + factory, "tools": json.dumps([F])}, OFFERED + ANSWERED),
        ({"messages": history('{"a":')}, ANSWERED.replace('{"a": 1}', '"{\\"a\\":"')),
        ({"messages": [*HELLO, {"role": "assistant", "content": None}, *HELLO]}, ASKED * 2),
        ({"messages": HELLO, "tools": TOOLS, "tool_choice": "none"}, OFFERED + ASKED),
        ({"messages": HELLO, "options": {"tools": [{"type": "function", **F}]}}, OFFERED + ASKED),
        ({"messages": HELLO, "tools": [], "tool_choice": "auto"}, ASKED),
        ({"messages": HELLO, "chat_template_kwargs": {"mood": "007"}}, ASKED + "007"),
        ({"messages": HELLO, "options": {"reasoning_effort": "low"}}, ASKED + "low"),
        ({"messages": HELLO, "add_generation_prompt": "false"}, "[user]ab"),
        (
            {"messages": [*HELLO, {"role": "assistant", "content": "c", "prefix": True}]},
            ASKED + "c",
        ),
    ]
    status, results, _ = run([line for line, _ in cases], *FLAGS)
    assert prompts(results) == [prompt for _, prompt in cases]
    assert status == 0 and not any("metadata" in result for result in results)


def test_what_is_wrong_is_named(run):
    named = {"type": "function", "function": {"name": "g"}}
    prefix = [{"role": "assistant", "content": "c", "prefix": True}]
    cases = {
        "leaves out message 1 (role 'critic')": dict(messages=[{"role": "critic", "content": "a"}]),
        "content must be a string": dict(messages=[{"role": "assistant", "text": "a"}]),
        "not None": dict(messages=[{"role": "user", "content": None}]),
        "with a name": dict(messages=[{"role": "assistant", "tool_calls": [{"id": "1"}]}]),
        "not in args": dict(messages=[{"role": "ai", "tool_calls": [{"name": "f", "args": {}}]}]),
        "nested": dict(tools="[" * 150 + "]" * 150),
        "list of functions": dict(tools=F),
        "two functions named 'f'": dict(tools=[F, F]),
        "not 'web_search'": dict(tools=[{"type": "web_search"}]),
        "input_schema": dict(tools=[{"name": "f", "input_schema": {}}]),
        "parameters must be": dict(tools=[{"name": "f", "parameters": []}]),
        "names 'g'": dict(tools=TOOLS, tool_choice=named),
        "there are no tools": dict(tool_choice="required"),
        "auto, none, required": dict(tools=TOOLS, tool_choice="any"),
        "cannot set chat_template": dict(chat_template_kwargs={"chat_template": "{{ 1 }}"}),
        "'chat_template' is not supported": dict(options={"chat_template": "{{ 1 }}"}),
        "reasoning_effort must be": dict(options={"reasoning_effort": "hard"}),
        "both be true": dict(continue_final_message=True, add_generation_prompt=True),
        "is a prefix": dict(messages=prefix, continue_final_message=False),
        "another in its options": dict(tools=TOOLS, options={"tools": [G]}),
        "tools needs messages": dict(messages=None, prompt="a", tools=TOOLS),
    }
    status, results, _ = run([{"messages": HELLO} | line for line in cases.values()], *FLAGS)
    assert status == 3
    for cause, result in zip(cases, results, strict=True):
        assert cause in result["error"]["message"]


def test_other_providers_batch_lines_are_named(run):
    contents = {"contents": [{"role": "user", "parts": [{"text": "a"}]}]}
    lines = [
        {"custom_id": "a", "params": {"max_tokens": 9, "messages": HELLO}},
        {
            "custom_id": "b",
            "request": {"messages": HELLO, "anthropic_version": "vertex-2023-10-16"},
        },
        {"key": "c", "request": contents},
        contents,
        {"recordId": "d", "modelInput": {"messages": HELLO}},
        {"contents": "a"},
    ]
    names = ["Anthropic", "Anthropic", "Gemini", "Gemini", "Bedrock", "--prompt-field"]
    for name, message in zip(names, prompts(run(lines)[1]), strict=True):
        assert name in message


def test_any_request_field_may_stand_at_the_top_level(run):
    fields = {"system": "s", "reasoning_effort": "low", "parallel_tool_calls": False}
    data = {"tool": "saw", "n_tokens": 3, "speed": 1, "predictions": [1], "image": None, "N": 1}
    data |= {"reasoning": "step by step", "params": {"size": 3}}
    lines = [
        {"messages": HELLO, "prediction": "a"} | fields | data,
        {"prompt": "a", "score_choices": ["a", "b"]},
    ]
    status, results, _ = run(lines, *FLAGS)
    assert status == 0 and prompts(results)[0] == f"[system]s{ASKED}low"
    assert results[0]["metadata"] == {"prediction": "a"} | data and len(results[1]["choices"]) == 2


def test_a_field_that_would_be_lost_on_the_model_fails_its_line(run):
    cases = [
        ({"enable_thinking": False}, "put it in chat_template_kwargs"),
        ({"max_output_tokens": 1}, "did you mean max_tokens?"),
        ({"max_token": 1}, "did you mean max_tokens?"),
        ({"topP": 1}, "did you mean top_p?"),
        ({"extra_body": {"top_k": 1}}, "put its fields in options"),
        ({"system_prompt": "s"}, "did you mean system?"),
        ({"system": "s", "messages": None, "prompt": "a"}, "--chat"),
        ({"system": "s", "messages": [{"role": "system", "content": "t"}]}, "keep one"),
        ({"image_path": "cat.png"}, "--image-field image_path"),
        ({"audio": ["cat.wav"]}, "only text and images"),
        ({"params": {"max_new_tokens": 1}}, "put its fields in options"),
        ({"reasoning": {"effort": "low"}}, "did you mean reasoning_effort?"),
        ({"chat_template_kwargs": {"enable_thinking": "false"}}, "false in quotes"),
        ({"multi_modal_data": {"video": "cat.mp4"}}, "only image"),
        ({"messages": [HELLO[0] | {"videos": ["cat.mp4"]}]}, "only text and image"),
        ({"custom_id": "a", "body": {"messages": HELLO}, "top_k": 1}, "outside body"),
        ({"num_predict": 1}, "did you mean max_tokens?"),
        ({"generation_kwargs": {"top_k": 1}}, "put its fields in options"),
    ]
    lines = [{"messages": HELLO} | line for line, _ in cases]
    for (_, cause), message in zip(cases, prompts(run(lines, *FLAGS)[1]), strict=True):
        assert cause in message
    _, results, _ = run(lines[:6] + lines[8:11], *FLAGS, "--prompt-field", "messages")
    assert prompts(results) == [ASKED] * 9 and results[0]["metadata"] == cases[0][0]
    assert "cannot read cat.png" in prompts(run(b"prompt,Image\na,cat.png", name="in.csv")[1])[0]


def test_the_last_assistant_message(run):
    answer = {"role": "assistant", "content": "c"}
    lines = [
        {"messages": [*HELLO, answer]},
        {"messages": [*HELLO, answer], "continue_final_message": True},
        {"messages": HELLO},
    ]
    first, *others = prompts(run(lines, *FLAGS)[1])
    assert "--last-assistant-message" in first and others == [ASKED + "c", ASKED]
    for action, expected in {"continue": "c", "answer": "c[assistant]", "data": ""}.items():
        status, results, _ = run(lines, *FLAGS, "--last-assistant-message", action)
        assert status == 0 and prompts(results) == [ASKED + expected, *others]
    assert results[0]["metadata"] == {"last_assistant_message": answer}
    assert run(lines, "--last-assistant-message", "drop")[0] == 2


def test_a_conversation_in_a_cell_must_be_json(run):
    table = io.StringIO()
    csv.writer(table).writerows([["talk"], [json.dumps(HELLO)], [str(HELLO)]])
    flags = (*FLAGS, "--chat", "--prompt-field", "talk")
    good, printed = prompts(run(table.getvalue().encode(), *flags, name="in.csv")[1])
    assert good == ASKED and "json.dumps" in printed


def test_a_path_to_the_prompt_and_pythons_names_of_types(run):
    def tool(mapping, number, sequence, **anything):
        sizes = {"type": sequence, "items": {"type": number}, "default": {"type": "dict"}}
        properties = {"type": sizes, "x": anything}
        return {"name": "f", "parameters": {"type": mapping, "properties": properties}}

    line = {"question": [HELLO], "function": [tool("dict", "float", "tuple", type="any")]}
    flags = ("--prompt-field", "question[0]", "--tools-field", "function")
    found = prompts(run([line, line | {"question": []}], *FLAGS, *flags)[1])
    assert found[0] == json.dumps([tool("object", "number", "array")]) + ASKED
    assert "question is a list of 0" in found[1]


def test_raw_prompts_to_a_chat_model_earn_one_mention_of_chat(run):
    assert run(['"a"', '"b"'])[2].count("pass --chat") == 1
    assert "pass --chat" not in run(['"a"'], "--chat")[2]
    assert "pass --chat" not in run([{"messages": HELLO}, {"prompt_token_ids": [5]}])[2]


def test_the_flags_give_what_a_line_does_not(run, tmp_path):
    (tmp_path / "tools.json").write_text(json.dumps(TOOLS, indent=2))
    flags = ("--tools", f"@{tmp_path / 'tools.json'}", "--reasoning-effort", "high")
    lines = [
        '"ab"',
        {"prompt": "ab", "tools": [G], "options": {"reasoning_effort": "low"}},
        {"messages": HELLO, "tools": [], "chat_template_kwargs": {"reasoning_effort": "max"}},
        {"prompt_token_ids": [5]},
    ]
    *good, bad = prompts(run(lines, *FLAGS, *flags)[1])
    assert good == [OFFERED + ASKED + "high", json.dumps([G]) + ASKED + "low", ASKED + "max"]
    assert "needs messages" in bad


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--tools", "tools.json"), "--tools is not JSON"),
        (("--tools", "@none.json"), "cannot read --tools"),
        (("--tools", ""), "--tools is empty"),
        (("--tools", "[{}]"), "--tools must each have a name"),
        (("--tools", OFFERED, "--tool-choice", '{"name": "g"}'), "--tool-choice names 'g'"),
        (("--reasoning-effort", "hard"), "--reasoning-effort must be"),
    ],
)
def test_a_wrong_flag_ends_the_job(run, flags, cause):
    status, _, err = run(['"ab"'], *flags)
    assert status == 2 and cause in err


def test_a_tables_tools_are_data_unless_a_flag_names_them(run):
    table = io.StringIO()
    sharegpt = json.dumps([{"from": "human", "value": "ab"}])
    csv.writer(table).writerows([("conversations", "tools"), (sharegpt, OFFERED), (sharegpt, "")])
    _, results, err = run(table.getvalue().encode(), *FLAGS, name="in.csv")
    assert prompts(results) == [ASKED] * 2 and err.count("--tools-field") == 1
    _, results, _ = run(None, *FLAGS, "--tools-field", "tools", name="in.csv")
    assert prompts(results) == [OFFERED + ASKED, ASKED] and "metadata" not in results[0]
    assert (
        "no 'tool' for" in prompts(run(None, *FLAGS, "--tools-field", "tool", name="in.csv")[1])[0]
    )


def test_python(checkpoint):
    types = pytest.importorskip("openai.types.chat")
    llm, params = start(checkpoint(), chat_template=TEMPLATE), SamplingParams(max_tokens=1)

    def sent(results):
        return [r.error.message if r.error else text_of(r.prompt_token_ids) for r in results]

    def chat(messages, **options):
        return sent(llm.chat(messages, params, use_tqdm=False, **options))

    talk = history('{"a": 1}')
    talk[1]["tool_calls"][0]["id"] = "1"
    from_client = [talk[0], types.ChatCompletionMessage(**talk[1]), talk[2]]
    from_pandas = history({"a": np.int64(1)})
    from_pandas[1] |= {"tool_calls": np.array(from_pandas[1]["tool_calls"]), "content": np.nan}
    as_dumped = ANSWERED.replace(
        '"name": "f", "arguments": {"a": 1}', '"arguments": {"a": 1}, "name": "f"'
    )
    assert chat([from_client, np.array(from_pandas)]) == [as_dumped, ANSWERED]
    assert chat(np.array(HELLO)) + chat(np.array([HELLO])) == [ASKED] * 2

    options = dict(tools=TOOLS, chat_template_kwargs={"mood": "x"}, reasoning_effort="low")
    assert chat(HELLO, **options) == [OFFERED + ASKED + "xlow"]
    assert chat(HELLO, add_generation_prompt=False) == ["[user]ab"]
    assert chat(HELLO, chat_template="{{ messages[0].content }}!") + chat(HELLO) == ["ab!", ASKED]
    each = [{"messages": HELLO, "tools": TOOLS}, HELLO, np.array(HELLO)]
    assert sent(llm.generate(each, params, use_tqdm=False)) == [OFFERED + ASKED, ASKED, ASKED]
    with pytest.raises(ValueError, match="there are no tools"):
        chat(HELLO, tool_choice="required")
    assert talk[1]["tool_calls"][0]["function"]["arguments"] == '{"a": 1}'  # It is the caller's.


def test_a_resumed_job_compares_tools_and_template_arguments(run, tmp_path):
    def ran(line, *flags):
        status, _, err = run([{"messages": HELLO} | line, '"a"'], *FLAGS, "-o", out, *flags)
        return err if status else prompts(map(json.loads, out.read_text().splitlines()))[0]

    out = tmp_path / "out"
    ordered, turned = ({"name": "f", "parameters": dict.fromkeys(keys, 1)} for keys in ("ab", "ba"))
    for tool in (ordered, turned):
        assert ran({"tools": [tool]}) == json.dumps([tool]) + ASKED
    for mood in "xy":
        assert ran({"chat_template_kwargs": {"mood": mood}}) == ASKED + mood
    assert "--tools was unset" in ran({}, "--tools", OFFERED)


def test_check_finds_what_is_left_out_and_shows_a_prompt(cli, checkpoint, tmp_path):
    lines = [
        {"messages": [{"role": "critic", "content": "a"}]},
        {"messages": [{"role": "human", "content": "a\n\x1b[2J"}], "tools": TOOLS},
        "ab " * 50,
    ]
    (tmp_path / "in").write_text("".join(json.dumps(line) + "\n" for line in lines))
    command = ("check", tmp_path / "in", "--model", checkpoint(), "--chat-template", TEMPLATE)
    status, out, _ = cli(*command)
    assert status == 3 and out.startswith("line 1: unsupported: the chat template leaves out")
    assert cli(*command, "--show-prompt", 1)[:2] == (3, out)
    assert cli(*command, "--show-prompt", 2)[:2] == (0, OFFERED + "[user]a\n\\x1b[2J[assistant]\n")
    cut = cli(*command, "--show-prompt", 3, "--truncate", "right", "--max-model-len", 8)[1]
    assert cut == "<s> ab \n"
    assert "no request begins on line 4" in cli(*command, "--show-prompt", 4)[2]
    assert "needs --model" in cli("check", tmp_path / "in", "--show-prompt", 1)[2]


def test_parquet_gives_the_prompts_of_jsonl(run, tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    rows = [
        {"messages": history({"a": 1}), "tools": [F]},
        {"messages": history({"b": "x"}), "tools": [G]},
    ]
    expected = prompts(run(rows, *FLAGS)[1])
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "in.parquet")
    found = prompts(run(None, *FLAGS, "--tools-field", "tools", name="in.parquet")[1])
    assert found == expected and found[0] == OFFERED + ANSWERED
