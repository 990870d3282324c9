"""The output processor: from a request's finished sequences to its result."""

import math
from collections.abc import Iterator
from typing import Any, cast

import numpy as np

from batchgen.data.errors import RequestError
from batchgen.data.logprobs import PackedLogprobs
from batchgen.data.request import (
    Failure,
    FinishReason,
    Logprob,
    Output,
    Request,
    Result,
    Score,
    ScoredChoice,
    Usage,
)
from batchgen.engine.choices import ChoiceTree, scored_choices
from batchgen.engine.input_processor import SequenceGroup
from batchgen.runner.logprobs import LogprobsTable
from batchgen.runner.sequence import Sequence
from batchgen.text.replies import Reply

LEAST_LOGPROB = -9999.0  # JSON has no -inf.
_POWERS_OF_TEN = np.array([float(10**power) for power in range(23)])  # all that are exact
_DIGITS = np.array([[6], [7], [8], [9]])  # A float32 needs at most 9, and 6 stand for any fewer.


def result_of(request: Request, work: list[tuple[SequenceGroup, list[Sequence]]]) -> Result:
    for sequence in (sequence for _, sequences in work for sequence in sequences):
        if sequence.outcome is None or isinstance(sequence.outcome, RequestError):
            return failure_of(request, sequence.outcome or RequestError("unfinished", "cancelled"))
    group, (first, *_) = work[0]
    outputs = []
    prompt_tokens = completion_tokens = truncated_tokens = reasoning_tokens = 0
    for own, sequences in work:
        prompt_tokens += len(own.prompt)
        truncated_tokens += own.truncated_tokens
        if own.sampling.max_tokens:
            completion_tokens += sum(len(s.tokens) - s.prompt_length for s in sequences)
        if not (own.continuation or own.choices):
            for output, reasoning_length in _outputs(own, sequences):
                outputs.append(output)
                reasoning_tokens += reasoning_length
    choices = _choices(group.choices, work[0][1]) if group.choices else None
    return Result(
        id=request.id,
        outputs=outputs,
        usage=Usage(
            prompt_tokens=prompt_tokens,
            completion_tokens=completion_tokens,
            truncated_tokens=truncated_tokens,
            reasoning_tokens=reasoning_tokens,
        ),
        prompt_token_ids=_prompt_token_ids(request, group) if group.returns_token_ids else None,
        prompt_logprobs=_prompt_logprobs(group, first),
        score=_score(group, first) if group.continuation else None,
        metadata=request.metadata,
        choice=max(choices, key=lambda one: one.logprob).text if choices else None,
        choices=choices,
        prompt=group.prompt_text,
    )


def failure_of(request: Request, error: RequestError) -> Result:
    failure = Failure(code=error.code, message=str(error), line=request.line, file=request.file)
    return Result(id=request.id, error=failure, metadata=request.metadata)


def _outputs(group: SequenceGroup, sequences: list[Sequence]) -> Iterator[tuple[Output, int]]:
    """Each output, and how many of its tokens are reasoning."""
    sampling, echoed = group.sampling, []
    if group.echo is not None and sampling.logprobs is not None:
        opening = Logprob(
            token_id=group.prompt[0], token=group.spell(group.prompt[0]), logprob=None, top=[]
        )
        echoed = [opening, *_logprobs(group, _prompt_table(sequences[0]), sampling.logprobs)]
    for index, sequence in enumerate(sequences):
        made, logprobs = sequence.output.tolist() if sampling.max_tokens else [], None
        if (count := sampling.logprobs) is not None:
            table = LogprobsTable.of(sequence.output_logprobs, count)
            logprobs = _logprobs(group, table, count, len(made))
            logprobs = [*echoed, *logprobs] if echoed else logprobs
        reason = cast(FinishReason, sequence.outcome)
        reply, stop = _reply(group, made, reason == "stop")
        if stop is None and reason == "stop":
            stop = group.stop_reasons.get(made[-1])
        output = Output(
            text=reply.text if group.stops else None,
            finish_reason="tool_calls" if reply.tool_calls and reason == "stop" else reason,
            token_ids=made if group.returns_token_ids or not group.stops else None,
            logprobs=logprobs,
            reasoning=reply.reasoning,
            tool_calls=reply.tool_calls,
            warning=reply.warning,
            index=index,
            stop_reason=stop,
        )
        yield output, reply.reasoning_tokens


def _reply(
    group: SequenceGroup, made: list[int], has_ended: bool
) -> tuple[Reply, str | int | None]:
    """The reply, and the stop string that cut it, if any."""
    if not group.stops:
        return Reply(""), None
    tokens = group.prompt.tolist() + made
    if group.parser:
        pieces, stop = group.stops.pieces(tokens, group.parser.tokens_apart)
        return group.parser.parse(group.prompt, made, pieces, has_ended), stop
    pieces, stop = group.stops.pieces(tokens)
    return Reply((group.echo or "") + "".join(piece.text for piece in pieces)), stop


def _prompt_token_ids(request: Request, group: SequenceGroup) -> list[int]:
    """Reuse the request's own ids if it has them: each new Python integer takes 32 bytes."""
    is_changed = group.truncated_tokens or group.continuation or group.choices
    if type(request.prompt) is tuple and not is_changed:
        return list(cast("tuple[int, ...]", request.prompt))
    return group.prompt.tolist()


def _prompt_table(sequence: Sequence) -> LogprobsTable:
    return LogprobsTable.of(sequence.prompt_logprobs, sequence.sampling.prompt_logprobs)


def _prompt_logprobs(group: SequenceGroup, sequence: Sequence) -> Any:
    if group.prompt_logprobs is None:
        return None
    packed = _logprobs(group, _prompt_table(sequence), group.prompt_logprobs)
    packed.is_prompt = True
    return packed


def _score(group: SequenceGroup, sequence: Sequence) -> Score:
    tokens, logprobs = (part[-group.continuation :] for part in _prompt_table(sequence))
    return Score(
        logprob=math.fsum(shortest(logprobs[:, 0])),
        tokens=group.continuation,
        is_greedy=bool((tokens[:, 0] == tokens[:, 1]).all()),
    )


def _choices(tree: ChoiceTree, branches: list[Sequence]) -> list[ScoredChoice]:
    logprobs = np.frombuffer(b"".join(one.candidate_logprobs for one in branches), np.float32)
    return scored_choices(tree, shortest(logprobs).tolist())


def _logprobs(
    group: SequenceGroup, table: LogprobsTable, count: int, positions: int | None = None
) -> Any:
    """A packed list of `Logprob`, with the `count` likeliest tokens at each position."""
    token_ids, logprobs = (part[:positions, : 1 + count].flatten() for part in table)
    tokens = list(map(group.spell, token_ids.tolist()))
    return PackedLogprobs(token_ids, tokens, shortest(logprobs), 1 + count)


def shortest(logprobs: np.ndarray) -> np.ndarray:
    """As float64, the shortest decimals that give back each float32.

    Rounding the whole array to each length is five times as fast as printing and parsing it.
    """
    logprobs = np.maximum(logprobs, np.float32(LEAST_LOGPROB))
    if len(logprobs) < 32:
        return _printed(logprobs)
    exact = logprobs.astype(float)
    sizes = np.fmax(abs(exact), 1e-14)
    scales = _POWERS_OF_TEN.take(_DIGITS - 1 - np.floor(np.log10(sizes)).astype(int), mode="clip")
    rounded = np.rint(exact * scales) / scales
    fits = rounded.astype(np.float32) == logprobs
    found: np.ndarray = rounded[3]
    for row in (2, 1, 0):
        found = np.where(fits[row], rounded[row], found)
    if (tiny := (sizes == 1e-14) & (exact != 0)).any():
        found[tiny] = _printed(logprobs[tiny])
    return found


def _printed(values: np.ndarray) -> np.ndarray:
    return np.array([*map(float, values.astype(bytes).tolist())])
