"""Conversations under real chat templates, against `apply_chat_template` on their clean form."""

import copy
import datetime
import json
import re
from unittest import mock

import jinja2
import pytest

import tiny
from batchgen.frontend.tokenizer import Tokenizer
from batchgen.protocol.conversation import REASONING_KEYS
from batchgen.protocol.defaults import Defaults
from batchgen.protocol.errors import BatchgenError, RequestError, UsageError
from batchgen.protocol.prompt import checked_chat_options, prompt_of, with_options
from scripted import quick_only
from templates import TEMPLATES

INNER = tiny.tokenizer()


def said(role, content, **others):
    return {"role": role, "content": content, **others}


def tool(name):
    city = {"type": "string", "description": "Where."}
    schema = {"type": "object", "properties": {"city": city}, "required": ["city"]}
    function = {"name": name, "description": "Looks it up.", "parameters": schema}
    return {"type": "function", "function": function}


def call(name, city, identity):
    function = {"name": name, "arguments": {"city": city}}
    return {"id": identity, "type": "function", "function": function}


# Each word between two Qs must reach the prompt.
TOOLS = [tool("QweatherQ"), tool("QclockQ")]
TALK = [
    said("system", "QbriefQ"),
    said("user", " QhelloQ\n"),
    said("assistant", "QhiQ"),
    said("user", 'QaskQ "é" {{ 1 }}'),
]
ONE_CALL = [
    *TALK,
    said("assistant", "", tool_calls=[call("QweatherQ", "QparisQ", "call00001")]),
    said("tool", '{"sky": "QclearQ"}', tool_call_id="call00001"),
]
TWO_CALLS = [
    *ONE_CALL,
    said("assistant", "QsunnyQ"),
    said("user", "QmoreQ"),
    said(
        "assistant",
        "QcheckingQ",
        tool_calls=[call("QclockQ", "QromeQ", "call00002"), call("QclockQ", "QosloQ", "call00003")],
    ),
    said("tool", "QnoonQ", tool_call_id="call00002"),
    said("tool", "QlateQ", tool_call_id="call00003"),
]
CASES = [
    (TALK, None),
    (TALK[1:], None),
    ([TALK[0], said("system", "QsecondQ"), *TALK[1:]], None),
    (TALK, TOOLS),
    (ONE_CALL, None),
    (ONE_CALL, TOOLS),
    (TWO_CALLS, TOOLS),
]


def tokenizer_of(source, defaults=None, **variables):
    return Tokenizer(copy.copy(INNER), TEMPLATES.get(source, source), variables, defaults)


def chat_of(messages, **options):
    return with_options(prompt_of({"messages": messages}), checked_chat_options(options))


def rendered(source, messages, **options):
    return tokenizer_of(source).chat.render(chat_of(messages, **options))


def reference(source, messages, **options):
    options = {"add_generation_prompt": True, "tokenize": False} | options
    return INNER.apply_chat_template(messages, chat_template=TEMPLATES[source], **options)


def messy(messages):
    """As a data set or an API would have them."""
    spelt = {"system": "Developer", "user": "User", "assistant": "GPT", "tool": "observation"}
    changed = copy.deepcopy(messages)
    for message in changed:
        message |= {"role": spelt[message["role"]], "name": None}
        for one in message.setdefault("tool_calls", []):
            one["function"]["arguments"] = json.dumps(one["function"]["arguments"])
        if message["role"] == "User":
            message["content"] = [{"type": "text", "text": message["content"]}]
    return changed


@pytest.mark.parametrize("name", quick_only(TEMPLATES, *(n for n in TEMPLATES if "_v" not in n)))
def test_every_template_gives_the_clean_forms_ids_or_a_named_error(name):
    tokenizer = tokenizer_of(name)
    for messages, tools in CASES:
        words = set(re.findall("Q[a-z]+Q", json.dumps([messages, tools])))
        try:
            expected = reference(name, messages, tools=tools)
        except Exception:
            expected = ""
        is_whole = all(word in expected for word in words)
        try:
            text = tokenizer.text(chat_of(messy(messages), tools=tools))
        except RequestError as error:
            assert not is_whole and re.match("the chat template (failed|leaves out)", str(error))
            continue
        assert all(word in text for word in words)
        if is_whole:  # Otherwise the template wanted another form, which other tests look at.
            ids = reference(name, messages, tools=tools, tokenize=True)["input_ids"]
            assert tokenizer.encode_bare(text) == ids


@pytest.mark.parametrize("name", [name for name in TEMPLATES if "_v" not in name][::8])
def test_conversations_rendered_together_get_their_own_texts(name):
    chats = [
        chat_of([said("user", f"line {index}")], add_generation_prompt=index % 3 > 0)
        for index in range(9)
    ]
    expected = [reference(name, chat.messages, **chat.options) for chat in chats]
    tokenizer = tokenizer_of(name)
    assert tokenizer.chat.render_all(chats) == expected
    with mock.patch.object(tokenizer.chat, "_text", wraps=tokenizer.chat._text) as calls:
        assert tokenizer.chat.render_all(chats) == expected
    assert calls.call_count == 2


def test_a_conversation_that_fails_among_others_gets_no_text():
    source = (
        "{% for m in messages %}{{ raise_exception('no') if m.content == 'bad' }}"
        "{{ m.content if m.content != 'lost' }}{% endfor %}"
    )
    render_all = tokenizer_of(source).chat.render_all
    chats = {text: chat_of([said("user", text)]) for text in ("one", "two", "lost", "bad")}
    assert render_all([chats["one"], chats["lost"], chats["two"]]) == ["one", "", "two"]
    assert render_all([chats["two"], chats["bad"]])[1] == ""


def test_no_real_template_is_said_to_lack_a_cue():
    assert len(TEMPLATES) > 100
    for name in TEMPLATES:
        assert "QhelloQ" in rendered(name, TALK[1:2])


@pytest.mark.parametrize(
    ("name", "messages", "tools", "cause"),
    [
        ("qwen3", [said("critic", "a"), *TALK[1:]], None, "message 1 (role 'critic')"),
        ("gptoss", [said("system", "a"), said("developer", "a"), TALK[1]], None, "message 2"),
        ("smollm2", TALK, TOOLS, "the tool 'QweatherQ'"),
        ("smollm2", ONE_CALL, None, "the call of 'QweatherQ' in message 5"),
        ("gptoss", [*TWO_CALLS[:8], *TWO_CALLS[8:]], TOOLS, "the call of 'QclockQ' in message 9"),
        ("llama3_1", [*TALK, ONE_CALL[4] | {"content": "a"}], TOOLS, "the text of message 5"),
        ("gemma", TALK, None, "System role not supported"),
        ("mistral", [TALK[1], ONE_CALL[4] | {"content": None}, TALK[2]], None, "must alternate"),
    ],
)
def test_what_a_template_leaves_out_is_named(name, messages, tools, cause):
    with pytest.raises(RequestError, match=re.escape(cause)):
        rendered(name, messages, tools=tools)


def test_text_that_is_dropped_for_what_it_says_is_noticed_in_a_known_shape():
    template = tokenizer_of(
        "{% for m in messages if '!' not in m.content %}{{ m.content }}{% endfor %}"
    )
    assert template.text(chat_of([said("user", "a"), said("user", "a")])) == "aa"
    with pytest.raises(RequestError, match="message 2"):
        template.text(chat_of([said("user", "a"), said("user", "a!")]))


def test_a_template_may_rewrite_text_and_drop_earlier_reasoning():
    assert rendered("{{ messages[0].content | upper | tojson }}", [said("user", 'a"')]) == '"A\\""'
    for turn in (
        said("assistant", "<think>QsecretQ</think>QhiQ"),
        said("assistant", "QhiQ", reasoning_content="QsecretQ"),
    ):
        assert rendered("qwen3", [*TALK[:2], turn, TALK[3]]) == reference("qwen3", TALK)


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content", "thinking"])
def test_reasoning_reaches_a_template_under_any_key(key):
    talk = [*TALK, ONE_CALL[4] | {key: "QthoughtQ"}, ONE_CALL[5]]
    for name in ("qwen3", "gptoss", "gemma4", "mistral_medium_3_5", "nemotron_3_nano"):
        assert rendered(name, talk, tools=TOOLS).count("QthoughtQ") == 1, name


@pytest.mark.parametrize("given", REASONING_KEYS)
@pytest.mark.parametrize("read", REASONING_KEYS)
def test_reasoning_does_not_depend_on_transformers_aliases(given, read):
    """Releases before 5.21 pass a message on as it is, which is what this stand-in does."""
    tokenizer = tokenizer_of("unused")
    source = "{% for m in messages %}{{ m.KEY }}{{ m.content }}{% endfor %}".replace("KEY", read)
    tokenizer.inner.apply_chat_template = lambda messages, **_: jinja2.Template(source).render(
        messages=messages
    )
    talk = [said("assistant", "b", **{given: "a"}), said("user", "c")]
    assert tokenizer.text(chat_of(talk)) == "abc"


@pytest.mark.parametrize("thinking", ["QthoughtQ", [{"type": "text", "text": "QthoughtQ"}]])
def test_thinking_parts_are_reasoning(thinking):
    parts = [{"type": "thinking", "thinking": thinking}, {"type": "text", "text": "QhiQ"}]
    talk = [*TALK, ONE_CALL[4] | {"content": parts}, ONE_CALL[5]]
    clean = [*TALK, ONE_CALL[4] | {"content": "QhiQ", "reasoning_content": "QthoughtQ"}, talk[-1]]
    for name in ("qwen3", "mistral_medium_3_5"):
        text = rendered(name, talk, tools=TOOLS)
        assert "QthoughtQ" in text and text == reference(name, clean, tools=TOOLS)

    only_parts = (
        "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for p in m.content %}"
        "{{ '<' ~ p.thinking ~ '>' if p['type'] == 'thinking' else p.text }}"
        "{% endfor %}{% endif %}{% endfor %}"
    )
    for turn in (said("assistant", parts), said("assistant", "QhiQ", reasoning="QthoughtQ")):
        assert rendered(only_parts, [turn, said("user", "a")]) == "<QthoughtQ>QhiQa"


def test_a_template_gets_the_form_that_it_needs():
    no_content = [*TALK, ONE_CALL[4] | {"content": None}, ONE_CALL[5]]
    for name in ("qwen3", "qwen3_v2"):  # The second trips on a message with no content.
        assert rendered(name, no_content, tools=TOOLS) == reference(name, ONE_CALL, tools=TOOLS)

    as_text = copy.deepcopy(ONE_CALL)
    as_text[4]["tool_calls"][0]["function"]["arguments"] = '{"city": "QparisQ"}'
    assert rendered("deepseekv3", ONE_CALL) == reference("deepseekv3", as_text)

    parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in TALK]
    assert rendered("smolvlm", TALK) == reference("smolvlm", parts)
    assert "type now = () => any" in rendered("gptoss", TALK, tools=[{"name": "now"}])

    flat = "{% for c in messages[0].tool_calls %}{{ c.name }}{{ c.arguments | tojson }}{% endfor %}"
    own = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"a": 1}}]}
    assert rendered(flat, [own], add_generation_prompt=True) == 'f{"a": 1}'


def test_long_call_ids_are_shortened_alike_for_a_template_that_refuses_them():
    source = (
        "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}"
        "{{ raise_exception('9') if c.id | length != 9 }}{{ c.function }}<{{ c.id }}>{% endfor %}"
        "{% if m.tool_call_id %}<{{ m.tool_call_id }}>{% endif %}{% endfor %}"
    )
    asked = said("assistant", "", tool_calls=[call("f", "a", "call_" + "x" * 24)])
    text = rendered(source, [asked, said("tool", "b", tool_call_id="call_" + "x" * 24)])
    first, second = re.findall(r"<(\w+)>", text)
    assert first == second and len(first) == 9


def test_a_spelling_that_the_template_names_is_kept():
    source = (
        "{% for m in messages %}{{ 'H' if m.role == 'human' else 'A' }}{{ m.content }}{% endfor %}"
    )
    talk = [said("human", "a"), said("gpt", "b"), said("human", "c")]
    assert rendered(source + "A", talk) == "HaAbHcA"


def test_the_last_message_is_continued_or_answered_only_on_request():
    talk = TALK[:3]
    continued = reference("qwen2_5", talk, add_generation_prompt=False, continue_final_message=True)
    assert continued.endswith("QhiQ")
    assert rendered("qwen2_5", talk, continue_final_message=True) == continued
    assert rendered("qwen2_5", [*talk[:2], talk[2] | {"prefix": True}]) == continued
    closed = reference("qwen2_5", talk, add_generation_prompt=False)
    assert rendered("qwen2_5", talk, add_generation_prompt=False) == closed
    assert rendered("qwen2_5", talk, add_generation_prompt=True) == reference("qwen2_5", talk)

    tokenizer = tokenizer_of("qwen2_5")
    for options in ({}, {}, {"continue_final_message": False}):
        with pytest.raises(RequestError, match="ends with the assistant's message"):
            tokenizer.text(chat_of(talk, **options))
    of_an_old_job = tokenizer_of("qwen2_5", Defaults(answer_after_assistant=True))
    assert of_an_old_job.text(chat_of(talk)) == reference("qwen2_5", talk)


@pytest.mark.parametrize(
    ("name", "flag", "line", "expected"),
    [
        ("qwen3", {"enable_thinking": False}, {}, {"enable_thinking": False}),
        (
            "qwen3",
            {"enable_thinking": False},
            {"chat_template_kwargs": {"enable_thinking": True}},
            {},
        ),
        ("qwen3", {"enable_thinking": False}, {"reasoning_effort": "low"}, {}),
        ("qwen3", {}, {"reasoning_effort": "none"}, {"enable_thinking": False}),
        ("gemma4", {}, {"reasoning_effort": "high"}, {"enable_thinking": True}),
        (
            "gptoss",
            {"reasoning_effort": "high"},
            {"reasoning_effort": "low"},
            {"reasoning_effort": "low"},
        ),
        ("qwen3", {"continue_final_message": True}, {"add_generation_prompt": True}, {}),
        ("qwen3", {"tools": TOOLS}, {}, {"tools": TOOLS}),
    ],
)
def test_a_lines_arguments_win_over_the_flags(name, flag, line, expected):
    text = tokenizer_of(name, **flag).text(chat_of(TALK, **line))
    assert text == reference(name, TALK, **expected)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("qwen3", {"chat_template_kwargs": {"thinking_mode": False}}, "not read thinking_mode"),
        ("gptoss", {"chat_template_kwargs": {"enable_thinking": False}}, "not read enable_"),
        ("smollm2", {"reasoning_effort": "low"}, "reasoning_effort 'low': remove"),
        ("gptoss", {"reasoning_effort": "none"}, "reasoning_effort 'none': choose"),
        ("gptoss", {"reasoning_effort": "minimal"}, "reasoning_effort 'minimal'"),
        ("gptoss", {"chat_template_kwargs": {"reasoning_effort": "none"}}, "'none'"),
        ("glm5_3", {"reasoning_effort": "medium"}, "'medium'"),  # It would write "Max".
    ],
)
def test_an_option_that_the_template_would_not_apply_fails(name, options, cause):
    with pytest.raises(RequestError, match=cause):
        rendered(name, TALK, **options)


def test_a_flags_variable_that_the_template_does_not_read_is_refused():
    with pytest.raises(UsageError, match="sets enable_thinkng"):
        tokenizer_of("qwen3", enable_thinkng=False)


@pytest.mark.parametrize("name", [n for n, source in TEMPLATES.items() if "strftime_now" in source])
def test_a_template_gets_the_jobs_date(name):
    with mock.patch("transformers.utils.chat_template_utils.datetime") as clock:
        clock.now.return_value = datetime.datetime(2001, 2, 3)
        expected = reference(name, TALK[1:], tools=TOOLS)
    tokenizer = tokenizer_of(name, Defaults(date="2001-02-03"))
    assert tokenizer.text(chat_of(TALK[1:], tools=TOOLS)) == expected


def test_a_date_in_any_format():
    source = "  {% set f = '%A, %B %-d' %}{{ strftime_now(f + ' %Y!') }}{{ messages[0].content }}"
    tokenizer = tokenizer_of(source, Defaults(date="2001-02-03"))
    assert tokenizer.text(chat_of([said("user", "a")])) == "Saturday, February 3 2001!a"


def test_a_template_with_no_cue_is_refused():
    turns = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    assert rendered(turns + "<assistant>", TALK).endswith("<assistant>")
    assert rendered(turns, TALK, add_generation_prompt=False).endswith("}}")
    with pytest.raises(RequestError, match="assistant's turn"):
        rendered(turns + "{# add_generation_prompt #}", TALK)
    with pytest.raises(BatchgenError, match="assistant's turn"):
        tokenizer_of(turns).chat.require_cue()


def test_a_model_with_a_second_template_for_tools():
    tokenizer = tokenizer_of(None)
    tokenizer.inner.chat_template = {
        "default": TEMPLATES["smollm2"],
        "tool_use": TEMPLATES["qwen3"],
    }
    assert tokenizer.text(chat_of(TALK)) == reference("smollm2", TALK)
    assert tokenizer.text(chat_of(TALK, tools=TOOLS)) == reference("qwen3", TALK, tools=TOOLS)
