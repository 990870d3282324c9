"""A loop of tool calls. The tool runs on a thread, so a slow one holds up no other row."""

import asyncio

from batchgen import SamplingParams

STOCK = {"lamp": 17, "chair": 342, "table": 58}
ITEM = {"type": "object", "properties": {"item": {"enum": [*STOCK]}}, "required": ["item"]}
TOOLS = [{"name": "get_stock", "description": "Count an item in stock.", "parameters": ITEM}]


def get_stock(item):
    return {"item": item, "count": STOCK.get(item, 0)}


async def main(row, llm):
    messages = [{"role": "user", "content": row["request"]}]
    for rounds in range(4):
        reply = (await llm.chat(messages, SamplingParams(max_tokens=64), tools=TOOLS)).outputs[0]
        if not reply.tool_calls:
            return {"answer": reply.text, "tool_rounds": rounds}
        calls = [{"name": call.name, "arguments": call.arguments} for call in reply.tool_calls]
        messages.append({"role": "assistant", "content": reply.text, "tool_calls": calls})
        for call in reply.tool_calls:
            found = await asyncio.to_thread(get_stock, **call.arguments)
            messages.append({"role": "tool", "content": found})
    raise RuntimeError("the model kept calling tools")
