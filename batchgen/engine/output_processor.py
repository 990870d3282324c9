"""From a request's finished sequences to its result."""

import math
from typing import Any

import numpy as np

from batchgen.data.errors import RequestError
from batchgen.data.request import (
    Failure,
    FinishReason,
    Logprob,
    Output,
    Request,
    Result,
    Score,
    Usage,
)
from batchgen.engine.input_processor import SequenceGroup
from batchgen.runner.sequence import LogprobsArrays, Sequence

LEAST_LOGPROB = -9999.0  # JSON has no -inf.


def result_of(request: Request, work: list[tuple[SequenceGroup, list[Sequence]]]) -> Result:
    for sequence in (sequence for _, sequences in work for sequence in sequences):
        if sequence.outcome is None or isinstance(sequence.outcome, RequestError):
            return failure_of(request, sequence.outcome or RequestError("unfinished", "cancelled"))
    group, (first, *_) = work[0]
    generating = [] if group.continuation else work
    return Result(
        id=request.id,
        outputs=[output for pair in generating for output in _outputs(*pair)],
        usage=Usage(
            prompt_tokens=sum(len(group.prompt) for group, _ in work),
            completion_tokens=sum(len(_made(t, s)) for t, sequences in work for s in sequences),
            truncated_tokens=sum(group.truncated_tokens for group, _ in work),
        ),
        prompt_token_ids=list(group.prompt) if group.returns_token_ids else None,
        prompt_logprobs=_prompt_logprobs(group, first),
        score=_score(group, first) if group.continuation else None,
        metadata=request.metadata,
    )


def failure_of(request: Request, error: RequestError) -> Result:
    failure = Failure(code=error.code, message=str(error), line=request.line)
    return Result(id=request.id, error=failure, metadata=request.metadata)


def _made(group: SequenceGroup, sequence: Sequence) -> list[int]:
    return sequence.tokens[len(group.prompt) :].tolist() if group.sampling.max_tokens else []


def _outputs(group: SequenceGroup, sequences: list[Sequence]) -> list[Output]:
    count, echoed, outputs = group.sampling.logprobs, [], []
    if group.echo is not None and count is not None:
        opening = Logprob(
            token_id=group.prompt[0], token=group.spell(group.prompt[0]), logprob=None, top=[]
        )
        echoed = [opening, *_logprobs(group, sequences[0].prompt_logprobs, count)]
    for sequence in sequences:
        made, text, logprobs = _made(group, sequence), None, None
        if group.stops:
            shown = made[:-1] if made and made[-1] in group.sampling.end_tokens else made
            text = (group.echo or "") + group.stops.text([*group.prompt, *shown])[0]
        if count is not None:  # A step that was in flight may have reported one token more.
            logprobs = echoed + _logprobs(group, sequence.output_logprobs[: len(made)], count)
        reason: FinishReason = "stop" if sequence.outcome == "stop" else "length"
        ids = made if group.returns_token_ids or text is None else None
        outputs.append(Output(text=text, finish_reason=reason, token_ids=ids, logprobs=logprobs))
    return outputs


def _prompt_logprobs(group: SequenceGroup, sequence: Sequence) -> list[Logprob | None] | None:
    if group.prompt_logprobs is None:
        return None
    return [None, *_logprobs(group, sequence.prompt_logprobs, group.prompt_logprobs)]


def _score(group: SequenceGroup, sequence: Sequence) -> Score:
    tokens, logprobs = (
        np.concatenate(part)[-group.continuation :]
        for part in zip(*sequence.prompt_logprobs, strict=True)
    )
    return Score(
        logprob=math.fsum(_written(logprobs[:, 0])),
        tokens=group.continuation,
        is_greedy=bool((tokens[:, 0] == tokens[:, 1]).all()),
    )


def _logprobs(group: SequenceGroup, reports: list[LogprobsArrays], count: int) -> list[Logprob]:
    if not reports:
        return []
    tokens, logprobs = (np.concatenate(part)[:, : 1 + count] for part in zip(*reports, strict=True))
    entries = []
    for ids, values in zip(tokens.tolist(), _written(logprobs), strict=True):
        others = zip(ids[1:], values[1:], strict=True)
        top = [Logprob(token_id=t, token=group.spell(t), logprob=value) for t, value in others]
        entries.append(
            Logprob(token_id=ids[0], token=group.spell(ids[0]), logprob=values[0], top=top)
        )
    return entries


def _written(logprobs: np.ndarray) -> Any:
    """As lists of the shortest decimals that give back each float32."""
    return np.maximum(logprobs, np.float32(LEAST_LOGPROB)).astype(str).astype(float).tolist()
