"""`LLM.map`, and what a program can count on: its noise, the cache, waiting and limits."""

import asyncio
import contextlib
import threading
from unittest import mock

import pandas as pd
import pytest

from batchgen import BatchgenError, SamplingParams
from harness import engine_of, generate, random_prompts, start

WARM = SamplingParams(temperature=1, max_tokens=8, ignore_eos=True)
ONE = SamplingParams(max_tokens=1)


@pytest.fixture(scope="module")
def llm(checkpoint):
    return start(checkpoint())


def mapped(llm, function, rows):
    return llm.map(function, rows, use_tqdm=False)


async def sample(llm, prompt="ab", params=WARM):
    return tuple((await llm.generate(prompt, params)).outputs[0].token_ids)


def test_noise_follows_the_row_the_content_and_the_repeat(llm):
    async def twice(row, llm):
        if row.get("detour"):
            await sample(llm, "another call")
        return {"samples": [await sample(llm), await sample(llm)]}

    a, b = mapped(llm, twice, pd.DataFrame({"id": ["a", "b"]}))
    assert len({*a["samples"], *b["samples"]}) == 4
    assert mapped(llm, twice, [{"id": "b", "detour": True}])[0]["samples"] == b["samples"]


def test_branches_get_their_results_in_the_order_of_their_calls(llm):
    async def race(row, llm):
        order = []

        async def branch(length):
            await sample(llm, params=SamplingParams(max_tokens=length, ignore_eos=True))
            order.append(length)

        await asyncio.gather(branch(9), branch(1), branch(5))
        return {"order": order}

    assert mapped(llm, race, [{}])[0]["order"] == [9, 1, 5]


def test_rows_that_wait_hold_up_no_other(llm):
    others_are_done = threading.Event()

    async def main(row, llm):
        if row["waits"]:
            return {"was_woken": await asyncio.to_thread(others_are_done.wait, 60)}
        for _ in range(3):
            await sample(llm)
        return await asyncio.to_thread(others_are_done.set)

    rows = mapped(llm, main, [{"waits": True}] * 100 + [{"waits": False}])
    assert [row["was_woken"] for row in rows] == [True] * 100


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5"])
def test_a_follow_up_finds_its_prefix_though_many_rows_are_waiting(checkpoint, name):
    llm = start(checkpoint(name), kv_cache_tokens=1024, max_num_seqs=2)
    page = engine_of(llm).config.cache.page_size
    prompts = random_prompts([4 * page + 8] * 40)
    params = SamplingParams(max_tokens=2, ignore_eos=True)

    async def two_turns(row, llm):
        prompt = [*row["ids"], *await sample(llm, row["ids"], params), 5, 6]
        return {"prompt": prompt, "answer": await sample(llm, prompt, params)}

    rows = mapped(llm, two_turns, [{"ids": ids} for ids in prompts])
    assert engine_of(llm).stats.cached_tokens >= 40 * 4 * page > 1024
    engine_of(llm).reset()
    alone = generate(llm, [row["prompt"] for row in rows[:4]], params)
    assert [tuple(r.outputs[0].token_ids) for r in alone] == [row["answer"] for row in rows[:4]]


def test_failures_stay_in_their_row(llm):
    async def leave():
        raise SystemExit(4)

    async def main(row, llm):
        match row["case"]:
            case "caught":
                try:
                    await sample(llm, "x" * 5000)
                except BatchgenError as error:
                    return {"code": error.code}
            case "uncaught":
                await asyncio.gather(sample(llm), sample(llm, ""))
            case "endless":
                while True:
                    try:
                        await sample(llm, params=ONE)
                    except Exception:
                        continue
            case "exits":
                await asyncio.gather(leave())
            case "gives up":
                endless = SamplingParams(max_tokens=400, ignore_eos=True)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(sample(llm, params=endless), 0.001)
                return {"tokens": await sample(llm)}
            case "abandons":
                await asyncio.wait([asyncio.ensure_future(sample(llm))], timeout=0)
                return {}
        return "text"

    cases = ["caught", "uncaught", "endless", "exits", "gives up", "abandons", "wrong"]
    with mock.patch("batchgen.job.programs.engine.MAX_CALLS", 5):
        rows = mapped(llm, main, [{"case": case} for case in cases])
    caught, uncaught, endless, exits, gives_up, abandons, wrong = rows
    assert gives_up["completion_tokens"] == len(gives_up["tokens"]) == 8
    assert (caught["code"], caught["error"], abandons["error"]) == ("prompt_too_long", None, None)
    assert uncaught["error"].startswith("program_error: empty_prompt: prompt is empty, at test_map")
    assert "over 5 calls" in endless["error"] and "SystemExit: 4" in exits["error"]
    assert "not str" in wrong["error"]
    assert not engine_of(llm).scheduler.unfinished()


def test_rows_in_flight_are_bounded(llm):
    running, most = set(), []

    async def main(row, llm):
        running.add(row["n"])
        await sample(llm, params=ONE)
        most.append(len(running))
        running.remove(row["n"])

    with mock.patch("batchgen.job.programs.engine.MAX_ROWS", 7):
        assert mapped(llm, main, [{"n": n} for n in range(30)]) == []
    assert (len(most), max(most)) == (30, 7)


def test_it_runs_inside_an_event_loop_and_after_ctrl_c(llm):
    async def main(row, llm):
        tokens = await sample(llm)
        if row.get("stops"):
            raise KeyboardInterrupt
        return {"tokens": tokens}

    async def notebook():
        return mapped(llm, main, [{}])

    expected = mapped(llm, main, [{}])
    with pytest.raises(KeyboardInterrupt):
        mapped(llm, main, [{"stops": True}, {}, {}])
    assert asyncio.run(notebook()) == expected and expected[0]["completion_tokens"] == 8
