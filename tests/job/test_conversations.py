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


def test_near_misses_are_data_with_one_warning(run):
    data = {
        "system": "Be brief.",
        "max_output_tokens": 1,
        "enable_thinking": False,
        "reasoning_effort": "low",
        "parallel_tool_calls": False,
        "thinking_token_budget": 5,
    }
    quiet = {"tool": "saw", "conversations": [{"from": "human", "value": "x"}]}
    status, results, err = run([{"messages": HELLO} | data | quiet] * 2, *FLAGS)
    assert status == 0 and prompts(results) == [ASKED] * 2
    assert results[0]["metadata"] == data | quiet
    assert err.count("is kept as data") == len(data)
    assert all(f"{name!r} is kept as data" in err for name in data)
    _, _, err = run([{"q": "a", "system": "b"}], "--template", "{system}{q}")
    assert "kept as data" not in err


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
