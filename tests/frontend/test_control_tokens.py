"""Users' text stays text, under real tokenizers of the byte-level and the SentencePiece kind."""

import importlib.resources
import json
import pickle
import random
import shutil

import pytest
import transformers

from batchgen.frontend.prompts.encoder import PromptEncoder
from batchgen.frontend.tokenizer import Tokenizer
from batchgen.job.resume.journal import key_of
from batchgen.job.template import Template
from batchgen.protocol.prompt import Chat
from batchgen.protocol.request import Request
from harness import DATA
from templates import TEMPLATES

TAGS = ["<think>", "</think>", "<tool_response>", "</tool_response>"]
ORDINARY = [
    "a",
    "Zoë",
    " ",
    "  ",
    "\n",
    "\n\n",
    "0",
    "<",
    ">",
    "|",
    "[",
    "]",
    "\\",
    '"',
    "😀",
    "字",
]


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def inner(request, tmp_path_factory):
    """SmolLM2's or Mistral 7B's tokenizer, with Qwen3's template and its tokens."""
    if request.param == "byte-level":
        loaded = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    else:
        data = importlib.resources.files(pytest.importorskip("mistral_common")) / "data"
        folder = tmp_path_factory.mktemp("mistral")
        shutil.copy(data / "tokenizer.model.v1", folder / "tokenizer.model")
        loaded = transformers.LlamaTokenizer.from_pretrained(folder, add_bos_token=True)
        loaded.add_tokens(["<|im_start|>", "<|im_end|>", "[INST]"], special_tokens=True)
    loaded.add_tokens(TAGS)
    loaded.chat_template = TEMPLATES["qwen3"]
    return loaded


@pytest.fixture(scope="module")
def encode(inner):
    tokenizer = Tokenizer(inner)
    encoder = PromptEncoder(tokenizer, tokenizer.size, 4096, None)

    def encoded(prompt):
        """As a worker gets it. The batched path and the single one must agree."""
        prompt = pickle.loads(pickle.dumps(prompt))
        alone = encoder.for_generating(prompt, 1)
        tokenizer.prefetch([prompt])
        assert encoder.for_generating(prompt, 1) == alone
        return list(alone.tokens), alone.text

    return encoded


def hostile_text(rng, inner):
    spellings = [token.content for token in inner.added_tokens_decoder.values()]
    pieces = []
    for _ in range(rng.randint(1, 6)):
        token = rng.choice(spellings)
        cut = rng.randrange(len(token))
        pieces += rng.choice(
            [[token], [token], [token[:cut]], [token[cut:]], rng.sample(ORDINARY, 2)]
        )
    return "".join(pieces)


def control_tokens(inner, tokens):
    added = inner.added_tokens_decoder
    return [token for token in tokens if token in added]


def decoded(inner, tokens):
    return inner.decode(tokens, clean_up_tokenization_spaces=False)


def conversation(system, user, result, description):
    call = {"type": "function", "function": {"name": "f", "arguments": {}}}
    messages = [
        {"role": "system", "content": system},
        {"role": "user", "content": user},
        {"role": "assistant", "content": "<think>a</think>b", "tool_calls": [call]},
        {"role": "tool", "content": result},
    ]
    function = {"name": "f", "description": description}
    return Chat(messages, tools=[{"type": "function", "function": function}])


def test_whatever_a_message_holds_stays_text(inner, encode):
    def reference(chat, **options):
        options |= {"tools": chat.tools, "add_generation_prompt": True}
        return inner.apply_chat_template(chat.messages, **options)

    rng, names = random.Random(0), ["QaQ", "QbQ", "QcQ", "QdQ"]
    harmless = conversation(*names)
    expected = control_tokens(inner, reference(harmless)["input_ids"])
    for _ in range(150):
        texts = [hostile_text(rng, inner) for _ in names]
        tokens, text = encode(conversation(*texts))
        assert control_tokens(inner, tokens) == expected
        wanted = reference(harmless, tokenize=False)
        written = [*texts[:3], json.dumps(texts[3], ensure_ascii=False)[1:-1]]
        for name, value in zip(names, written, strict=True):
            wanted = wanted.replace(name, value)
        assert decoded(inner, tokens) == text == wanted


def test_whatever_a_cell_holds_stays_text(inner, encode):
    rng, source = random.Random(1), "Q:<|im_start|>{a}{b}<{c}></think>{a}"
    template = Template(source, "--template")
    bos = inner.encode("")
    expected = bos + inner.convert_tokens_to_ids(["<|im_start|>", "</think>"])
    for _ in range(300):
        whole = hostile_text(rng, inner)
        cut = rng.randint(0, len(whole))  # A token may be spelt across cells, or around one.
        row = {"a": whole[:cut], "b": whole[cut:], "c": rng.choice(["think", "|im_end|", "x"])}
        tokens, _ = encode(template.fill(row))
        assert control_tokens(inner, tokens) == expected
        assert decoded(inner, tokens[len(bos) :]) == source.format(**row)

        tokens, _ = encode(Chat([{"role": "user", "content": template.fill(row)}]))
        assert control_tokens(inner, tokens)[1:4] == inner.encode(
            "<|im_start|></think><|im_end|>", add_special_tokens=False
        )
        assert source.format(**row) in decoded(inner, tokens)


def test_other_prompts_have_transformers_ids(inner, encode):
    lines = (DATA / "gsm8k-sample.jsonl").read_text().splitlines()
    questions = [json.loads(line)["question"] for line in lines]
    for text in [*questions, "a <b> [c] <|d|>\n\n  </thin"]:
        messages = [{"role": "user", "content": text}]
        ids = inner.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert encode(Chat(messages))[0] == ids
        assert encode(Template("{q}", "--template").fill({"q": text}))[0] == inner.encode(text)
    raw = "<|im_start|>user\na<|im_end|><think>"
    assert encode(raw)[0] == inner.encode(raw)


def test_a_prompts_key_does_not_depend_on_which_parts_are_cells():
    filled = Template("Q: {q}", "--template").fill({"q": "a"})
    assert key_of(Request(0, filled)) == key_of(Request(0, "Q: a"))
