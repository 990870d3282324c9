"""Generate, check and retry. The same call gives a new sample each time that a row makes it."""

from batchgen import SamplingParams

WARM = SamplingParams(temperature=1.0, max_tokens=32)
MAX_TRIES = 8


async def main(row, llm):
    for tries in range(1, MAX_TRIES + 1):
        result = await llm.chat([{"role": "user", "content": row["question"]}], WARM)
        output = result.outputs[0]
        if output.finish_reason == "stop" and row["reference"] in output.text:
            return {"answer": output.text, "tries": tries}
    return None  # This drops the row.
