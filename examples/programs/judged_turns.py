"""Two turns, and then a judge of the second answer."""

from batchgen import SamplingParams

SHORT = SamplingParams(max_tokens=48)
YES_OR_NO = SamplingParams(score_choices=["Yes", "No"])


async def main(row, llm):
    messages = [{"role": "user", "content": row["question"]}]
    first = (await llm.chat(messages, SHORT)).outputs[0].text
    messages.append({"role": "assistant", "content": first})
    messages.append({"role": "user", "content": row["follow_up"]})
    second = (await llm.chat(messages, SHORT)).outputs[0].text

    question = f"{row['question']} {row['follow_up']}\nAnswer: {second}\nIs the answer correct?"
    verdict = await llm.chat([{"role": "user", "content": question}], YES_OR_NO)
    return {"first": first, "second": second, "p_correct": verdict.choices[0].probability}
