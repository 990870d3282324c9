"""Tiny models with a real family's chat template and markers, which say what a test tells them."""

from typing import NamedTuple

import pytest

import tiny
from batchgen import SamplingParams
from harness import before_each_draw, generate, start
from templates import TEMPLATES

QUESTION = [{"role": "user", "content": "hi"}]


class Family(NamedTuple):
    template: str  # the name of one that trl ships, or else words that a real one has
    ends: str
    special: str = ""
    added: str = ""  # tokens that are not special
    variables: dict | None = None


_QWEN = dict(ends="<|im_end|>", special="<|im_start|>")
_QWEN_TAGS = "<think> </think> <tool_call> </tool_call>"
_DEEPSEEK = dict(ends="<｜end▁of▁sentence｜>", added="<｜User｜> <｜Assistant｜> <think> </think>")  # noqa: RUF001
FAMILIES = {
    "qwen2.5": Family("qwen2_5", **_QWEN, added="<tool_call> </tool_call>"),
    "qwen3": Family("qwen3", **_QWEN, added=_QWEN_TAGS),
    "qwen3-untokenised": Family("qwen3", **_QWEN),
    "qwen3-thinking": Family("qwen3_thinking_2507", **_QWEN, added=_QWEN_TAGS),
    "qwen3-coder": Family("qwen3_coder", **_QWEN, added=_QWEN_TAGS),
    "qwen3.5": Family("qwen3_5_think", **_QWEN, added=_QWEN_TAGS),
    "qwen3.6": Family("qwen3_6", **_QWEN, added=_QWEN_TAGS),
    "nemotron3": Family("nemotron_3_nano", **_QWEN, added=_QWEN_TAGS),
    "r1-distill": Family("deepseek_r1_distill", **_DEEPSEEK),
    "r1-distill-first": Family("deepseek_r1_distill_v2", **_DEEPSEEK),
    "llama3": Family(
        "llama3_1", "<|eot_id|>", "<|start_header_id|> <|end_header_id|> <|python_tag|> <|eom_id|>"
    ),
    "mistral": Family(
        "mistral_medium_3_5", "</s>", "[INST] [/INST] [THINK] [/THINK] [TOOL_CALLS] [ARGS]"
    ),
    "gemma4": Family(
        "gemma4_v10",
        "<turn|>",
        '<|turn> <|channel> <channel|> <|tool_call> <tool_call|> <|tool_response> <|"|>',
        variables={"enable_thinking": True},
    ),
    "gpt-oss": Family(
        "gptoss", "<|return|>", "<|start|> <|channel|> <|message|> <|end|> <|constrain|> <|call|>"
    ),
    "mistral-v3": Family("[TOOL_CALLS]", "</s>", "[TOOL_CALLS]"),
    "granite3.2": Family("Here is my thought process: <|tool_call|>", "</s>", "<|tool_call|>"),
    "granite3.3": Family("<response></response> <|tool_call|>", "</s>", "<|tool_call|>"),
    "nemotron2": Family("<think> <TOOLCALL>", "</s>"),
}


def quick_only(names, *quick):
    """Parameters for a test, which is slow for every family but these."""
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


def template_of(name):
    source = FAMILIES[name].template
    if not source.isidentifier():
        return f"{{# {source} #}}{{{{ tools | tojson if tools }}}}{tiny.TEMPLATE}"
    return TEMPLATES[source]


def save(name, folder, response_template=None):
    family, tokenizer = FAMILIES[name], tiny.tokenizer()
    tokenizer.add_tokens([family.ends, *family.special.split()], special_tokens=True)
    tokenizer.add_tokens(family.added.split())
    tokenizer.chat_template, tokenizer.response_template = template_of(name), response_template
    end = tokenizer.convert_tokens_to_ids(family.ends)
    sizes = dict(num_hidden_layers=1, num_attention_heads=2, max_position_embeddings=8192)
    tiny.model("qwen3", eos_token_id=end, **sizes).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


class Scripted:
    def __init__(self, name, folder, where="cpu", **options):
        self.family = FAMILIES[name]
        self.llm = start(folder, where, chat_template_kwargs=self.family.variables, **options)
        self.tokenizer = self.llm._llm_engine.input_processor.tokenizer.inner

    def ids(self, text):
        """As after other text, and so with no space put in front."""
        tokens = self.tokenizer.encode("</s>" + text, add_special_tokens=False)
        return tokens[1:]

    def written(self, message, **options):
        """The reply that the template itself writes for an assistant's message."""
        options = dict(self.family.variables or {}, tokenize=False, **options)
        prompt = self.tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, **options)
        whole = self.tokenizer.apply_chat_template([*QUESTION, message], **options)
        assert whole.startswith(prompt)
        return whole.removeprefix(prompt)

    def results(self, *cases):
        """A case is the reply that the model strongly prefers, a prompt, and sampling settings."""
        scripts, params, end = {}, [], self.ids(self.family.ends)
        for number, (reply, _, settings) in enumerate(cases):
            settings = {"max_tokens": 1000 + number} | settings  # It also tells the cases apart.
            scripts[settings["max_tokens"]] = self.ids(reply) if isinstance(reply, str) else reply
            params.append(SamplingParams(**settings))
        assert len(scripts) == len(cases)

        def prefer(logits, request, position):
            script = scripts[request.max_tokens][position:] or end
            logits[script[0]] += 100

        prompts = [{"messages": QUESTION} | p if isinstance(p, dict) else p for _, p, _ in cases]
        with before_each_draw(self.llm, prefer):
            return generate(self.llm, prompts, params)

    def outputs(self, *cases):
        results = self.results(*cases)
        assert [result.error for result in results] == [None] * len(cases)
        return [result.outputs[0] for result in results]


def parts(output):
    """What an output says, for comparing with a tuple."""
    calls = [(call.name, call.arguments) for call in output.tool_calls or ()]
    return output.reasoning, output.text, calls, output.finish_reason, output.warning
