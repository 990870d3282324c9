"""`LLM` as scripts use it: vLLM's idioms, tables, interruptions, streams and threads."""

import contextlib
import dataclasses
import itertools
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import harness
import tiny
from batchgen import LLM, BatchgenError, SamplingParams
from batchgen.engine import llm_engine
from harness import assert_balanced, engine_of, generate, random_prompts, start, tokens_of

TEN = SamplingParams(max_tokens=10, ignore_eos=True)
CONVERSATION = [{"role": "system", "content": "be brief"}, {"role": "user", "content": "hello"}]
SOURCE = str(harness.ROOT / "batchgen")


def test_a_script_in_vllm_s_manner(checkpoint, tmp_path):
    settings = dict(do_sample=True, temperature=0.6, top_k=20)
    folder = tiny.copy(checkpoint(), tmp_path, "generation_config.json", **settings)
    llm = LLM(model=str(folder), tensor_parallel_size=1, device="cpu")
    params = llm.get_default_sampling_params()
    assert (params.temperature, params.top_k, params.max_tokens) == (0.6, 20, None)
    params.max_tokens, params.top_p, params.n, params.logprobs = 3, 0.9, 2, 0
    assert llm.get_default_sampling_params().max_tokens is None

    results = llm.generate(["one", "two", [5, 6], "x" * 2000], params)
    assert [result.prompt for result in results] == ["one", "two", None, "x" * 2000]
    assert [output.index for output in results[0].outputs] == [0, 1]
    for output in results[0].outputs:
        assert output.cumulative_logprob == pytest.approx(sum(x.logprob for x in output.logprobs))
    assert generate(llm, "one", TEN)[0].outputs[0].cumulative_logprob is None

    render = llm.get_tokenizer().apply_chat_template
    text = render(CONVERSATION, tokenize=False, add_generation_prompt=True)
    results = llm.chat(CONVERSATION, params, use_tqdm=False) + llm.chat([CONVERSATION] * 3, params)
    assert [result.prompt for result in results] == [text] * 4
    own = dict(chat_template="{{ messages | join }}", add_generation_prompt=False)
    results = llm.chat([CONVERSATION] * 2, params, **own)
    assert results[1].prompt == "".join(map(str, CONVERSATION))


def test_an_output_says_what_stopped_it(checkpoint):
    llm = start(checkpoint())
    tokenizer = llm.get_tokenizer()
    end, (letter,) = tokenizer.eos_token_id, tokenizer.encode("a", add_special_tokens=False)
    for token, stops, expected in [
        (letter, {}, ("length", None)),
        (letter, dict(stop=["b", "a"]), ("stop", "a")),
        (letter, dict(stop_token_ids=[letter]), ("stop", letter)),
        (end, dict(stop_token_ids=[end]), ("stop", None)),
        (end, dict(stop=tokenizer.eos_token, ignore_eos=True), ("stop", tokenizer.eos_token)),
    ]:
        params = SamplingParams(max_tokens=4, allowed_token_ids=[token], **stops)
        (output,) = generate(llm, "one", params)[0].outputs
        assert (output.finish_reason, output.stop_reason) == expected


def test_an_assignment_is_checked():
    params = SamplingParams(response_format={"type": "json_object"})
    params.stop, params.max_tokens = "a", np.int64(3)
    expected = dataclasses.replace(params, stop=["a"], max_tokens=3)
    for name, value in [("top_p", 2), ("structured_outputs", {"regex": "a"}), ("max_token", 1)]:
        with pytest.raises(ValueError, match=name):
            setattr(params, name, value)
    assert params == expected and type(params.max_tokens) is int
    params.stop = None
    assert params.stop is None
    assert {SamplingParams(n=2): 1}[SamplingParams(n=2)] == 1


def test_a_stream_keeps_the_parameters_that_it_was_given(checkpoint):
    params = dataclasses.replace(TEN)
    stream = start(checkpoint()).stream(["a"], params)
    params.max_tokens = 1
    assert next(stream).usage.completion_tokens == 10


def test_other_arguments_are_refused_with_what_to_use(checkpoint):
    llm = start(checkpoint())
    for call, remedy in [
        (lambda: LLM("m", enable_lora=True), r"LLM does not have vLLM's enable_lora: use LLM\(lo"),
        (lambda: LLM("m", max_model_length=9), "did you mean max_model_len"),
        (lambda: LLM("m", of_next_year=1), "of_next_year: it takes model, .*revision"),
        (lambda: SamplingParams(best_of=2), "SamplingParams does not have vLLM's best_of: use `n`"),
        (lambda: llm.generate("a", lora_request=None), r"SamplingParams\(lora=name\)"),
        (lambda: llm.chat(CONVERSATION, mm_processor_kwargs={}), "give it to LLM"),
    ]:
        with pytest.raises(ValueError, match=remedy):
            call()
    with pytest.raises(ValueError, match="must be at least 1"):
        LLM("m", tensor_parallel_size=0)


def test_tables_are_refused_and_their_columns_run(checkpoint):
    llm, table = start(checkpoint()), pa.table({"prompt": ["a"], "messages": [CONVERSATION]})
    frame = table.to_pandas()
    for method, whole in itertools.product([llm.generate, llm.chat, llm.stream], [table, frame]):
        with pytest.raises(ValueError, match=f"a whole {type(whole).__name__}: give one of its"):
            method(whole, TEN)

    expected = tokens_of(llm.generate("a", TEN) + llm.chat(CONVERSATION, TEN))
    assert isinstance(frame["messages"][0], np.ndarray)
    for prompts, chats in [
        (frame["prompt"], frame["messages"]),
        (frame["prompt"].to_numpy(), frame["messages"].to_numpy()),
        (table["prompt"], table["messages"]),
        (np.array("a"), frame["messages"][0]),
        (pd.Index(["a"]), np.array([CONVERSATION])),
    ]:
        assert tokens_of(llm.generate(prompts, TEN) + llm.chat(chats, TEN)) == expected


def test_one_thing_is_not_taken_for_a_list_of_its_parts(checkpoint):
    llm = start(checkpoint())
    assert tokens_of(generate(llm, CONVERSATION, TEN)) == tokens_of(llm.chat(CONVERSATION, TEN))
    (result,) = generate(llm, b"abc", TEN)
    assert "is bytes, not text" in result.error.message
    with pytest.raises(ValueError, match=r"must be SamplingParams, not \{'n': 1"):
        generate(llm, "a", {"n": 1, "seed": 0})


@contextlib.contextmanager
def interrupted_at(line):
    """Ctrl-C, once so many lines of batchgen have run. Yields a counter of them."""
    lines = itertools.count()

    def trace(frame, event, argument):
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename.startswith(SOURCE) else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield lines
    finally:
        sys.settrace(before)


@pytest.mark.parametrize("trials", [15, pytest.param(1500, marks=pytest.mark.slow)])
def test_ctrl_c_at_any_moment(checkpoint, trials):
    llm, generator = start(checkpoint(), max_num_seqs=3), random.Random(trials)
    prompts = ["one", "two" * 30, "three", "four"]
    params = [
        SamplingParams(max_tokens=3, n=2, temperature=1, seed=0, repetition_penalty=2),
        SamplingParams(max_tokens=2, logprobs=1, prompt_logprobs=1, stop="zz"),
        SamplingParams(max_tokens=2, structured_outputs={"regex": "[a-c]+"}),
        SamplingParams(score_choices=["x", "yes", "no"]),
    ]

    def outcomes():
        return [dataclasses.replace(one, id=0) for one in generate(llm, prompts, params)]

    expected = outcomes()
    with interrupted_at(-1) as lines:
        outcomes()
    count, tracebacks = next(lines), []
    for _ in range(trials):
        for _ in range(generator.choice([1, 1, 2])):  # The second may hit the recovery.
            line = generator.randrange(count if generator.random() < 0.8 else 200)
            try:
                with interrupted_at(line):
                    outcomes()
            except KeyboardInterrupt as interrupt:
                tracebacks.append(interrupt)  # A notebook keeps these, and so their frames.
        assert outcomes() == expected, line
        assert not harness.unfinished(engine_of(llm).scheduler)
        assert_balanced(engine_of(llm).scheduler)
    assert len(tracebacks) > trials


def sequences_by_step(llm, prompts):
    runner = engine_of(llm).runner
    with mock.patch.object(runner, "launch", wraps=runner.launch) as launch:
        generate(llm, prompts, TEN)
    return [len(call.args[0].slots) for call in launch.call_args_list]


@pytest.mark.parametrize("where", ["cpu", harness.ON_GPU])
@pytest.mark.parametrize("count", [16, pytest.param(40, marks=pytest.mark.slow)])
def test_a_paused_stream_neither_slows_a_call_nor_suffers_from_it(checkpoint, where, count):
    llm, prompts = (
        start(checkpoint(), where, max_num_seqs=4, speculate=False),
        random_prompts(range(5, 5 + count)),
    )
    params = SamplingParams(max_tokens=9, n=3, temperature=1, seed=0, frequency_penalty=1)
    expected, alone = tokens_of(generate(llm, prompts, params)), sequences_by_step(llm, "a")

    stream = llm.stream(prompts, params)
    results = [next(stream)]
    assert len(harness.unfinished(engine_of(llm).scheduler)) > 4
    assert sequences_by_step(llm, "a") == alone
    results += itertools.islice(stream, 9)
    assert sequences_by_step(llm, "a") == alone

    interrupt = mock.patch.object(engine_of(llm).runner, "launch", side_effect=KeyboardInterrupt)
    with interrupt, pytest.raises(KeyboardInterrupt):
        generate(llm, "a", TEN)
    assert tokens_of([*results, *stream]) == expected
    assert_balanced(engine_of(llm).scheduler)


@pytest.mark.parametrize("count", [6, pytest.param(20, marks=pytest.mark.slow)])
def test_streams_side_by_side_and_end_to_end(checkpoint, count):
    llm, prompts = start(checkpoint(), max_num_seqs=4), random_prompts(range(5, 5 + count))
    first = tokens_of(generate(llm, prompts, TEN))
    for pair in zip(llm.stream(prompts, TEN), llm.stream(prompts, TEN), first, strict=True):
        assert tokens_of(pair[:2]) == [pair[2]] * 2

    second = tokens_of(generate(llm, [outputs[0] for outputs in first], TEN))
    streamed = (result.outputs[0].token_ids for result in llm.stream(prompts, TEN))
    called = (generate(llm, prompt, TEN)[0].outputs[0].token_ids for prompt in prompts)
    assert tokens_of(llm.stream(streamed, TEN)) == tokens_of(llm.stream(called, TEN)) == second


def test_a_second_thread_is_refused_only_while_the_first_is_at_work(checkpoint):
    llm, inside, go_on = start(checkpoint()), threading.Event(), threading.Event()
    expected = tokens_of(generate(llm, ["a", "b"], TEN))

    def prompts():
        yield "a"
        inside.set()
        go_on.wait(60)
        yield "b"

    with ThreadPoolExecutor(1) as pool:
        stream = llm.stream(prompts(), TEN)
        first = pool.submit(next, stream)
        inside.wait(60)
        for call in (lambda: generate(llm, "a", TEN), lambda: next(llm.stream("a", TEN))):
            with pytest.raises(BatchgenError, match="another thread is using this LLM"):
                call()
        go_on.set()
        assert tokens_of([first.result(), *stream]) == expected


def test_too_many_logprobs_fail_their_line_at_once(run, cli, checkpoint, tmp_path):
    huge = {"prompt": "a", "n": 2500, "temperature": 1, "logprobs": 100, "max_tokens": 16}
    status, lines, _ = run([huge, '"a"'])
    assert status == 3 and lines[1]["error"] is None
    assert "2,000,000 logprobs" in lines[0]["error"]["message"]
    assert "2,000,000 logprobs" in cli("check", tmp_path / "in.jsonl", "--model", checkpoint())[1]


def test_logprobs_that_turn_out_too_many_fail_their_line(checkpoint, monkeypatch):
    monkeypatch.setattr(llm_engine, "MAX_LOGPROBS", 120)
    llm = start(checkpoint(), max_num_seqs=5)
    params = [dataclasses.replace(TEN, logprobs=3, n=n, temperature=1) for n in (20, 3)]
    failed, fits = generate(llm, ["a", "b"], params)
    assert "logprobs" in failed.error.message and fits.error is None
    assert engine_of(llm).stats.output_tokens < 100
    assert not harness.unfinished(engine_of(llm).scheduler)


def test_too_many_copies_of_a_prompt_fail_their_line(checkpoint, tmp_path):
    llm = start(tiny.copy(checkpoint(), tmp_path, max_position_embeddings=8192))
    (result,) = generate(llm, random_prompts([8000]), SamplingParams(n=16384, temperature=1))
    assert "over the limit of 67,108,864" in result.error.message
