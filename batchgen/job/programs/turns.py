"""The program behind `--turns-field`. Its row is a conversation that has no answers yet."""

import asyncio
import dataclasses
from typing import Any, cast

from batchgen.job.programs.engine import RowState
from batchgen.protocol.conversation import checked_messages
from batchgen.protocol.errors import RequestError
from batchgen.protocol.prompt import Chat
from batchgen.protocol.request import Output, Result


def first_turn(chat: Chat) -> Chat:
    has_system = chat.messages[0]["role"] == "system"
    return chat._replace(messages=chat.messages[: 1 + has_system])


async def answer_in_turn(row: RowState) -> Result:
    """Each of the first turn's `n` samples goes on as a conversation of its own."""
    chat = cast(Chat, row.request.prompt)
    opening = first_turn(chat)
    questions = chat.messages[len(opening.messages) :]
    result = await row.call(opening, row.request.params)
    if not result.outputs:
        raise RequestError("a request that only scores has no answer to go on from", "unsupported")
    one_sample = dataclasses.replace(row.request.params, n=1)

    async def go_on(first: Output) -> Result:
        latest = dataclasses.replace(result, outputs=[first])
        messages, answers = opening.messages, [first.text or ""]
        for question in questions:
            messages = [*messages, _as_message(latest.outputs[0]), question]
            latest = await row.call(chat._replace(messages=messages), one_sample)
            answers.append(latest.outputs[0].text or "")
        latest.outputs[0].turns = answers
        return latest

    ends = await asyncio.gather(*map(go_on, result.outputs))
    return dataclasses.replace(ends[0], outputs=[end.outputs[0] for end in ends], usage=row.usage)


def _as_message(answer: Output) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": answer.text}
    if answer.tool_calls:
        message["tool_calls"] = [*map(dataclasses.asdict, answer.tool_calls)]
    return checked_messages("messages", [message])[0]
