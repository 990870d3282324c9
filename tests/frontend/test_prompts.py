"""From text to tokens: what is added to it, and what a huge one costs."""

import random

import pytest
from tokenizers import processors

import tiny
from batchgen import LLM, SamplingParams
from batchgen.frontend.prompts import encoder as prompts
from batchgen.frontend.prompts.encoder import PromptEncoder
from batchgen.frontend.tokenizer import Tokenizer
from batchgen.protocol.errors import RequestError
from batchgen.protocol.prompt import Chat

CONTEXT = 200


def encoder_of(side=None, inner=None):
    tokenizer = Tokenizer(inner or tiny.tokenizer())
    return PromptEncoder(tokenizer, tokenizer.size, CONTEXT, side)


def words(characters):
    rng = random.Random(0)
    return "".join(rng.choices(["ab ", "cd ", "a", "é", "\n"], k=characters // 2))


def conversation(*texts):
    roles = ["system", "user", "assistant", "user"]
    return Chat([{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)])


def counting(encoder, monkeypatch):
    """The lengths of the texts that are tokenised from now on."""
    lengths, encode = [], encoder.tokenizer.inner.encode

    def counted(text, **options):
        lengths.append(len(text))
        return encode(text, **options)

    monkeypatch.setattr(encoder.tokenizer.inner, "encode", counted)
    return lengths


def test_no_end_token_follows_a_prompt():
    closing = tiny.tokenizer()
    specials = [("<s>", closing.bos_token_id), ("</s>", closing.eos_token_id)]
    processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=specials)
    closing.backend_tokenizer.post_processor = processor
    assert closing.encode("ab")[-1] == closing.eos_token_id
    plain, ours = encoder_of(), encoder_of(inner=closing)
    for text in ("ab", "ab</s>"):  # One that the user wrote stays.
        assert ours.for_generating(text, 1) == plain.for_generating(text, 1)
        assert ours.for_scoring(text, " cd") == plain.for_scoring(text, " cd")
        ours.tokenizer.prefetch([text])
        assert ours.for_generating(text, 1) == plain.for_generating(text, 1)
    long = "ab " * CONTEXT
    cut = encoder_of("right", closing).for_generating(long, 1)
    assert cut == encoder_of("right").for_generating(long, 1)


@pytest.mark.slow
def test_scores_on_a_real_tokenizer_saved_with_add_eos_token(tmp_path):
    import transformers

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    transformers.AutoTokenizer.from_pretrained(name, add_eos_token=True).save_pretrained(tmp_path)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).encode("a")[-1] == 2
    llm = LLM(name, tokenizer=tmp_path, dtype="float32", device="cpu")
    choices = [SamplingParams(score_continuation=text) for text in (" Paris", " Rome")]
    results = llm.generate(["The capital of France is"] * 2, choices, use_tqdm=False)
    assert [one.score.logprob for one in results] == pytest.approx([-0.7565, -9.2880], abs=1e-3)


@pytest.mark.parametrize("side", ["left", "right"])
def test_reading_only_the_ends_keeps_the_same_tokens(side, monkeypatch):
    encoder, long = encoder_of(side), words(30_000)
    cases = [long, conversation("s", long), conversation("s", "a", long, "b")]

    def encoded():
        generating = [encoder.for_generating(prompt, 10) for prompt in cases]
        return generating + [encoder.for_scoring(prompt, " cd") for prompt in cases]

    whole = encoded()
    monkeypatch.setattr(prompts, "_TOKENISED_WHOLE", 10_000)
    for exact, quick in zip(whole, encoded(), strict=True):
        assert (quick.tokens, quick.continuation) == (exact.tokens, exact.continuation)
        assert quick.cut == pytest.approx(exact.cut, rel=0.05)


@pytest.mark.parametrize("side", ["left", pytest.param("right", marks=pytest.mark.slow), None])
def test_20_mb_cost_about_what_is_kept(side, monkeypatch):
    encoder, huge = encoder_of(side), words(2000) * 10_000
    lengths = counting(encoder, monkeypatch)
    for prompt in (huge, conversation("s", huge), conversation("s", "a", huge, "b")):
        if side:
            assert len(encoder.for_generating(prompt, 10).tokens) == CONTEXT - 10
            assert len(encoder.for_scoring(prompt, " cd").tokens) == CONTEXT + 1
        else:
            with pytest.raises(RequestError, match=r"the prompt has [\d,]+ characters"):
                encoder.for_generating(prompt, 10)
    with pytest.raises(RequestError, match=r"the system message|the prompt has"):
        encoder.for_generating(conversation(huge, "a"), 10)
    for prompt in ("a", (5, 6)):
        with pytest.raises(RequestError, match=r"score_continuation has [\d,]+ characters"):
            encoder.for_scoring(prompt, huge)
    assert max(lengths) < 10_000 and sum(lengths) < 300_000
