"""Stops, decoding and templates, with a model that says what each test tells it to."""

import random
from unittest import mock

import numpy as np
import pytest

import tiny
from batchgen import SamplingParams
from batchgen.engine.tokenizer_loader import load_pretrained
from batchgen.frontend.replies.stops import UNKNOWN_TOKEN, StopFilter
from batchgen.frontend.tokenizer import Tokenizer, byte_alphabet
from batchgen.protocol.core import StopRule
from harness import engine_of, generate, start

TOKENIZER = tiny.tokenizer()
EMOJI = ["<0xF0>", "<0x9F>", "<0x98>", "<0x80>"]
SHOWN, KEPT = dict(skip_special_tokens=False), dict(include_stop_str_in_output=True)


@pytest.fixture(scope="module")
def llm(checkpoint):
    return start(checkpoint())


def says(llm, pieces, prompt="a", **settings):
    """The output when the model strongly prefers `pieces`, and "z" after or instead of them."""
    sampler, script = engine_of(llm).runner.sampler, TOKENIZER.convert_tokens_to_ids(pieces)
    draw = sampler.draw

    def scripted(logits, rows):
        logits[:, TOKENIZER.convert_tokens_to_ids("z")] += 50
        for row, position in enumerate(rows.positions):  # A step that checks guesses has several.
            logits[row, script[position:][:1]] += 100
        return draw(logits, rows)

    with mock.patch.object(sampler, "draw", scripted):
        params = SamplingParams(**{"max_tokens": len(pieces)} | settings)
        output = generate(llm, prompt, params)[0].outputs[0]
    return output.text, output.finish_reason, len(output.token_ids)


@pytest.mark.parametrize(
    ("pieces", "settings", "expected"),
    [
        (["ab", "cd", "e"], dict(stop="bc"), ("a", "stop", 2)),
        (["ab", "cd"], dict(stop=["d", "bc"]), ("a", "stop", 2)),
        (["b", "c"], dict(stop="ab"), ("bc", "length", 2)),  # The prompt's "a" does not count.
        (["x", "▁b", "y"], dict(stop=" b"), ("x", "stop", 2)),
        (["x", *EMOJI, "y"], dict(stop="😀"), ("x", "stop", 5)),
        (["x", *["<|end|>"] * 9, "y", "e"], dict(stop="xy"), ("", "stop", 11)),
        (["x", "<|end|>", "y"], dict(stop="<|end|>"), ("x", "stop", 2)),
        (["x", "<|end|>", "y", "e"], dict(stop="<|end|>y"), ("x", "stop", 3)),
        (["<|end|>", "x", "<|end|>", "e"], dict(stop="x<|end|>"), ("", "stop", 3)),
        (["x", "y", "<|end|>", "e"], dict(stop="<|end|>y"), ("xye", "length", 4)),
        (["x", "<|end|>", "y"], dict(stop=["<|end|>y", "xy"]), ("", "stop", 3)),
        (["<|end|>", "y"] * 3, dict(stop="<|end|>y", min_tokens=2), ("y", "stop", 4)),
        (["x", "<|end|>", "▁b", "</s>"], SHOWN, ("x<|end|> b", "stop", 4)),
        (["x", "<|end|>", "y"], SHOWN | dict(stop="xy"), ("x<|end|>y", "length", 3)),
        (["x", "</s>"], SHOWN | KEPT, ("x</s>", "stop", 2)),
        (["x", "</s>"], KEPT, ("x", "stop", 2)),
        (["ab", "cd", "e"], KEPT | dict(stop="bc"), ("abc", "stop", 2)),
        (["x", "ab", "y"], KEPT | dict(stop_token_ids=[286]), ("xab", "stop", 2)),
        (["x", "</s>", "y"], dict(), ("x", "stop", 2)),
        (["x", "</s>", "y"], dict(ignore_eos=True), ("xy", "length", 3)),
        (["x", "ab", "y"], dict(stop_token_ids=[286], ignore_eos=True), ("x", "stop", 2)),
        (["x"] * 20, dict(stop="x", min_tokens=10), ("x" * 10, "stop", 11)),
        (["x", *"y" * 11], dict(stop="x", min_tokens=10), ("x" + "y" * 11, "length", 12)),
        (["</s>"] * 5, dict(min_tokens=3), ("zzz", "stop", 4)),
        (["▁b", "▁c"], dict(), (" b c", "length", 2)),
        (["x", *EMOJI], dict(), ("x😀", "length", 5)),
        (["x", *EMOJI], dict(max_tokens=3), ("x\ufffd", "length", 3)),
        (EMOJI * 3, dict(max_tokens=10), ("😀😀\ufffd", "length", 10)),
    ],
)
def test_how_an_output_ends(llm, pieces, settings, expected):
    assert says(llm, pieces, **settings) == expected


def test_prompt_plus_text_is_the_decoding_of_all_tokens():
    rng, ours = random.Random(0), Tokenizer(TOKENIZER)
    parts = ["a", " ", " b", "cd", "😀", "é", "語", "\n", "<|end|>", " ."]
    for _ in range(500):
        prompt, output = ("".join(rng.choices(parts, k=rng.randint(1, 12))) for _ in range(2))
        start_at = len(TOKENIZER.encode(prompt))
        tokens = TOKENIZER.encode(prompt + output)
        whole, before = (
            TOKENIZER.decode(t, skip_special_tokens=True) for t in (tokens, tokens[:start_at])
        )
        assert before + ours.continuation(tokens, start_at, len(tokens)) == whole


def test_byte_level_tokens_decode_as_in_transformers():
    inner, rng = (
        load_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", None, False),
        random.Random(0),
    )
    inner.add_tokens(["two words", "Ġé", "語é"])
    ours = Tokenizer(inner)
    single_bytes = inner.convert_tokens_to_ids([*byte_alphabet()])
    pool = [*single_bytes, *range(20), *range(len(inner) - 3, len(inner) + 2)]
    for _ in range(2000):
        tokens = rng.choices(pool, k=6) + rng.choices(range(len(inner)), k=2)
        expected = inner.backend_tokenizer.decode(tokens, skip_special_tokens=True)
        assert ours.continuation(tokens, 0, len(tokens)) == expected


@pytest.mark.parametrize("name", ["tiny", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_screening_for_stop_strings_misses_none(name):
    inner = TOKENIZER if name == "tiny" else load_pretrained(name, None, False)
    rng, ours = random.Random(0), Tokenizer(inner)
    parts = ["a", " ", " b", "cd", "😀", "é", "語", "\n", "\n\n", " .", "  "]
    pool = [token for part in parts for token in ours.encode_bare(part)] + [ours.end_token]
    prompt = ours.encode("a")
    for _ in range(300):
        tokens = prompt + rng.choices(pool, k=12) + ours.encode_bare("".join(rng.sample(parts, 5)))
        ends = range(len(prompt) + 1, len(tokens) + 1)
        texts = {end: ours.continuation(tokens, len(prompt), end) for end in ends}
        start = rng.randrange(len(texts[len(tokens)]))
        stop = texts[len(tokens)][start : start + rng.randint(1, 4)]
        screen = StopFilter(ours, StopRule(strings=(stop,)))
        strings, passes = (
            screen.for_output(len(prompt), 0),
            screen.may_stop(np.array(tokens), np.array([UNKNOWN_TOKEN, *tokens[:-1]])),
        )
        found = (end for end in ends if passes[end - 1] and strings.completed_by_last(tokens[:end]))
        assert next(found, None) == next(end for end in ends if stop in texts[end]), (stop, tokens)


def test_screening_for_stop_strings_looks_at_the_token_before():
    ours = Tokenizer(TOKENIZER)
    a, b, c = TOKENIZER.convert_tokens_to_ids(["a", "b", "c"])
    screen = StopFilter(ours, StopRule(strings=("ab",)))
    previous = np.array([a, c, UNKNOWN_TOKEN, ours.end_token])
    assert screen.may_stop(np.full(4, b), previous).tolist() == [True, False, True, True]


def test_allowed_token_ids(llm):
    allowed = TOKENIZER.convert_tokens_to_ids(["b", "c", "</s>"])
    common = dict(allowed_token_ids=allowed, temperature=5, max_tokens=20, min_tokens=10, n=4)
    params = [SamplingParams(**common), SamplingParams(**common | {"allowed_token_ids": None})]
    restricted, free = generate(llm, ["a", "a"], params)
    assert {t for output in restricted.outputs for t in output.token_ids} == set(allowed)
    assert len({t for output in free.outputs for t in output.token_ids}) > 20
    for settings, word in [
        (dict(allowed_token_ids=[999]), "999"),
        (dict(allowed_token_ids=[tiny.EOS], min_tokens=1), "min_tokens"),
        (dict(allowed_token_ids=[5], structured_outputs={"regex": "a"}), "structured output"),
    ]:
        assert word in generate(llm, "a", SamplingParams(**settings))[0].error.message
    with pytest.raises(ValueError, match="must not be empty"):
        SamplingParams(allowed_token_ids=[])


def test_a_template_gets_the_date_of_the_options(checkpoint, monkeypatch):
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "1000000000")
    llm = start(checkpoint(), chat_template="{{ strftime_now('%Y') + messages[0].content }}")
    chat = [{"role": "user", "content": "a"}]
    assert llm.chat(chat, SamplingParams(max_tokens=1), use_tqdm=False)[0].prompt == "2001a"


def test_either_end_token_stops(checkpoint, tmp_path):
    llm = start(tiny.copy(checkpoint(), tmp_path, "generation_config.json", eos_token_id=[1, 2]))
    assert says(llm, ["x", "</s>", "y"]) == says(llm, ["x", "<|end|>", "y"]) == ("x", "stop", 2)
    assert says(llm, ["<|end|>", "</s>", "y"], ignore_eos=True) == ("y", "length", 3)


def test_chat_templates(checkpoint, llm):
    def rendered(llm, content):
        result = llm.chat([{"role": "user", "content": content}], SamplingParams(max_tokens=1))[0]
        return result.error.message if result.error else TOKENIZER.decode(result.prompt_token_ids)

    assert rendered(llm, "{{ 1 }}") == "<s>[user]{{ 1 }}<|end|>[assistant]"
    assert rendered(llm, [{"type": "text", "text": "ab"}]) == rendered(llm, "ab")
    assert "of type text" in rendered(llm, [{"type": "video_url"}])
    assert rendered(start(checkpoint(), chat_template_kwargs={"mood": "ok"}), "a").endswith("]ok")
    assert rendered(start(checkpoint(), chat_template="{{ messages[0].content }}x"), "a") == "ax"
    refusing = start(checkpoint(), chat_template="{{ raise_exception('roles must alternate') }}")
    assert "roles must alternate" in rendered(refusing, "a")
    with pytest.raises(ValueError, match="not valid Jinja"):
        start(checkpoint(), chat_template="{% if %}")


@pytest.mark.parametrize(
    ("side", "text", "chat"),
    [
        ("left", "<s>" + "y" * 49, "<s>[system]s<|end|>[user]" + "y" * 21 + "<|end|>[assistant]"),
        ("right", "<s> " + "x" * 48, "<s>[system]s<|end|>[user]" + "x" * 21 + "<|end|>[assistant]"),
    ],
    ids=["left", "right"],
)
def test_truncation_keeps_the_frame_and_leaves_room(checkpoint, side, text, chat):
    llm, long = start(checkpoint(), truncate=side, max_model_len=60), "x" * 100 + "y" * 100

    def conversation(system):
        return {"messages": [dict(role="system", content=system), dict(role="user", content=long)]}

    prompts = [long, conversation("s"), "x" * 57, conversation("s" * 60)]
    cut, cut_chat, fitting, hopeless = generate(
        llm, prompts, SamplingParams(max_tokens=10, ignore_eos=True)
    )
    assert TOKENIZER.decode(cut.prompt_token_ids) == text
    assert TOKENIZER.decode(cut_chat.prompt_token_ids).replace(" ", "") == chat
    assert (cut.usage.truncated_tokens, cut.usage.completion_tokens) == (152, 10)
    assert fitting.usage.truncated_tokens == 0 and hopeless.error.code == "prompt_too_long"
