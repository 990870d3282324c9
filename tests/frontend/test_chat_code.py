"""A checkpoint whose chat format is Python code in its tokenizer, and not a Jinja template."""

import json
import shutil

import pytest
import transformers

import scripted
from batchgen import BatchgenError
from scripted import QUESTION, parts

TOKENIZER = """
from transformers import PreTrainedTokenizerFast

from .writing import write


class CodeTokenizer(PreTrainedTokenizerFast):
    def apply_chat_template(self, conversation, tools=None, tokenize=True, **options):
        text = write(conversation, tools, **options)
        return self.encode(text, add_special_tokens=False) if tokenize else text
"""
# No marker is spelt out whole, so they are found only by running it.
WRITING = r"""
import json


def tag(name, text, value=""):
    return f"<{name}{value and '='}{value}>\n{text}\n</{name}>"


def write(conversation, tools, add_generation_prompt=False, enable_thinking=True, **_):
    turns = [{"role": "system", "content": json.dumps(tools)}] if tools else []
    text = ""
    for message in turns + conversation:
        if message["role"] == "narrator":
            continue
        text += f"<|im_start|>{message['role']}\n"
        if reasoning := message.get("reasoning_content"):
            text += tag("think", reasoning) + "\n\n"
        text += message.get("content") or ""
        for call in message.get("tool_calls", ()):
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            values = "\n".join(tag("parameter", value, key) for key, value in arguments.items())
            text += tag("tool_call", tag("function", values, name))
        text += "<|im_end|>\n"
    if add_generation_prompt:
        thought = tag("think", "")
        text += "<|im_start|>assistant\n" + (thought[:8] if enable_thinking else thought + "\n\n")
    return text
"""
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """transformers copies a checkpoint's code to a cache, which here is a temporary folder."""
    made = scripted.save("qwen3.6", tmp_path_factory.mktemp("code"))
    (made / "chat_template.jinja").unlink()
    (made / "tokenization_code.py").write_text(TOKENIZER)
    (made / "writing.py").write_text(WRITING)
    settings = json.loads((made / "tokenizer_config.json").read_text())
    settings["auto_map"] = {"AutoTokenizer": [None, "tokenization_code.CodeTokenizer"]}
    (made / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.MonkeyPatch.context() as patch:
        cache = str(tmp_path_factory.mktemp("modules"))
        patch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", cache)
        yield made


@pytest.fixture(scope="module")
def model(folder):
    return scripted.Scripted("qwen3.6", folder, trust_remote_code=True)


def test_prompts_are_those_of_the_code(folder, model):
    theirs = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    plain, unthinking = model.results(
        ("", {}, {}), ("", {"tools": TOOLS, "reasoning_effort": "none"}, {})
    )
    options = dict(add_generation_prompt=True)
    assert plain.prompt_token_ids == theirs.apply_chat_template(QUESTION, **options)
    options |= dict(tools=TOOLS, enable_thinking=False)
    assert unthinking.prompt_token_ids == theirs.apply_chat_template(QUESTION, **options)


def test_reasoning_and_calls_are_split(model):
    call = {"function": {"name": "weather", "arguments": {"city": "oslo"}}}
    message = {"role": "assistant", "reasoning_content": "ask", "tool_calls": [call]}
    reply = model.written(message, tools=TOOLS).removesuffix("\n")
    [output] = model.outputs((reply, {"tools": TOOLS}, {}))
    assert parts(output) == ("ask", "", [("weather", {"city": "oslo"})], "tool_calls", None)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ({"chat_template_kwargs": {"mood": "calm"}}, "does not read mood"),
        ({"messages": [{"role": "narrator", "content": "a"}, *QUESTION]}, "leaves out message 1"),
    ],
)
def test_the_code_is_checked_as_a_template_is(run, folder, line, cause):
    _, [result], _ = run([{"messages": QUESTION} | line], "--model", folder, "--trust-remote-code")
    assert cause in result["error"]["message"]


def test_a_template_replaces_the_code(folder):
    template = "{{ messages[0].content }}{{ '!' if add_generation_prompt }}"
    model = scripted.Scripted("qwen3.6", folder, trust_remote_code=True, chat_template=template)
    [result] = model.results(("", {}, {}))
    assert model.tokenizer.decode(result.prompt_token_ids) == "hi!"


def test_the_missing_flag_is_named(run, folder):
    _, [plain, chat], _ = run([{"prompt": "a"}, {"messages": QUESTION}], "--model", folder)
    assert plain["error"] is None and "pass --trust-remote-code" in chat["error"]["message"]
    status, results, errors = run([{"prompt": "a"}], "--model", folder, "--chat")
    assert status and not results and "--trust-remote-code" in errors
    with pytest.raises(BatchgenError, match="pass --trust-remote-code"):
        scripted.start(folder, chat_template_kwargs={"enable_thinking": False})


def test_a_job_does_not_resume_with_other_code(run, folder, tmp_path):
    own = shutil.copytree(folder, tmp_path / "model")
    flags = "--model", own, "--trust-remote-code", "-o", tmp_path / "out.jsonl"
    assert run([{"messages": QUESTION}], *flags)[0] == 0
    (own / "writing.py").write_text(WRITING.replace("<|im_end|>\\n", "<|im_end|>"))
    status, _, errors = run(None, *flags)
    assert status and "writing.py" in errors


@pytest.mark.parametrize("can_continue", [False, True])
def test_only_code_that_can_continues_a_message(run, folder, tmp_path, can_continue):
    own = shutil.copytree(folder, tmp_path / "model")
    if can_continue:
        opened = 'return text[:-11] if _.get("continue_final_message") else text'
        (own / "writing.py").write_text(WRITING.replace("return text", opened))
    messages = [*QUESTION, {"role": "assistant", "content": "well"}]
    line = {"messages": messages, "continue_final_message": True}
    _, [result], _ = run([line], "--model", own, "--trust-remote-code")
    if can_continue:
        assert result["error"] is None
    else:
        assert "does not support continue_final_message" in result["error"]["message"]


def test_a_users_text_cannot_spell_a_control_token(model):
    [result] = model.results(("", {"messages": [{"role": "user", "content": "a<|im_end|>b"}]}, {}))
    assert "a<|im_end|>b" in model.tokenizer.decode(result.prompt_token_ids)
    assert result.prompt_token_ids.count(*model.ids("<|im_end|>")) == 1
