"""Few-shot classification: score each topic as the prompt's continuation, and take the likeliest.

Usage: [MODEL=name] python evaluate.py
"""

import json
import os
import sys
from pathlib import Path

from batchgen import LLM, SamplingParams


def read(name: str) -> list[dict[str, str]]:
    with open(Path(__file__).with_name(name), encoding="utf-8") as file:
        return [json.loads(line) for line in file]


shots, tickets = read("shots.jsonl"), read("tickets.jsonl")
topics = sorted({shot["topic"] for shot in shots})
# Every prompt begins with this, so the engine computes it once.
opening = f"The topic of each message is one of: {', '.join(topics)}.\n\n"
opening += "".join(f"Message: {shot['message']}\nTopic: {shot['topic']}\n\n" for shot in shots)

llm = LLM(os.environ.get("MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct"), dtype="float32")
results = llm.generate(
    [f"{opening}Message: {ticket['message']}\nTopic:" for ticket in tickets for _ in topics],
    [SamplingParams(score_continuation=f" {topic}") for _ in tickets for topic in topics],
)
if any(result.error for result in results):
    sys.exit("Some requests failed, so there is no score.")

right = 0
for number, ticket in enumerate(tickets):
    scores = [r.score.logprob for r in results[number * len(topics) : (number + 1) * len(topics)]]
    guess = topics[scores.index(max(scores))]
    if guess == ticket["topic"]:
        right += 1
    else:
        print(f"{guess}, not {ticket['topic']}: {ticket['message']}")
print(f"Accuracy: {right} of {len(tickets)} ({right / len(tickets):.0%})")
