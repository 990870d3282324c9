"""A majority vote. Five lines of reasoning run at once, and each ends in one of the options."""

import asyncio
from collections import Counter

from batchgen import SamplingParams

WARM = SamplingParams(temperature=0.7, max_tokens=32)
VOTERS = 5


async def main(row, llm):
    async def vote():
        messages = [{"role": "user", "content": row["question"]}]
        thought = (await llm.chat(messages, WARM)).outputs[0].text
        messages.append({"role": "assistant", "content": thought})
        messages.append({"role": "user", "content": "Say it in one word."})
        return (await llm.chat(messages, SamplingParams(score_choices=row["options"]))).choice

    votes = Counter(await asyncio.gather(*(vote() for _ in range(VOTERS))))
    [(answer, count)] = votes.most_common(1)
    return {"answer": answer, "votes": count}
