"""From a request's finished samples to its result."""

import math
from collections.abc import Sequence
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
from batchgen.engine.input_processor import Task
from batchgen.runner.sequence import Report, Sample

LEAST_LOGPROB = -9999.0  # JSON has no -inf.


def result_of(request: Request, work: list[tuple[Task, list[Sample]]]) -> Result:
    for sample in (sample for _, samples in work for sample in samples):
        if sample.outcome is None or isinstance(sample.outcome, RequestError):
            return failure_of(request, sample.outcome or RequestError("unfinished", "cancelled"))
    task, (first, *_) = work[0]
    generating = [] if task.continuation else work
    return Result(
        id=request.id,
        outputs=[output for pair in generating for output in _outputs(*pair)],
        usage=Usage(
            prompt_tokens=sum(len(task.prompt) for task, _ in work),
            completion_tokens=sum(len(_made(t, s)) for t, samples in work for s in samples),
            truncated_tokens=sum(task.truncated_tokens for task, _ in work),
        ),
        prompt_token_ids=list(task.prompt) if task.returns_token_ids else None,
        prompt_logprobs=_prompt_logprobs(task, first),
        score=_score(task, first) if task.continuation else None,
        metadata=request.metadata,
    )


def failure_of(request: Request, error: RequestError) -> Result:
    failure = Failure(code=error.code, message=str(error), line=request.line)
    return Result(id=request.id, error=failure, metadata=request.metadata)


def _made(task: Task, sample: Sample) -> list[int]:
    return sample.tokens[len(task.prompt) :].tolist() if task.policy.max_tokens else []


def _outputs(task: Task, samples: list[Sample]) -> list[Output]:
    count, echoed, outputs = task.policy.logprobs, [], []
    if task.echo is not None and count is not None:
        opening = Logprob(
            token_id=task.prompt[0], token=task.spell(task.prompt[0]), logprob=None, top=[]
        )
        echoed = [opening, *_logprobs(task, samples[0].prompt_reports, count)]
    for sample in samples:
        made, text, logprobs = _made(task, sample), None, None
        if task.stops:
            shown = made[:-1] if made and made[-1] in task.policy.end_tokens else made
            text = (task.echo or "") + task.stops.text([*task.prompt, *shown])[0]
        if count is not None:  # A step that was in flight may have reported one token more.
            logprobs = echoed + _logprobs(task, sample.output_reports[: len(made)], count)
        reason: FinishReason = "stop" if sample.outcome == "stop" else "length"
        ids = made if task.returns_token_ids or text is None else None
        outputs.append(Output(text=text, finish_reason=reason, token_ids=ids, logprobs=logprobs))
    return outputs


def _prompt_logprobs(task: Task, sample: Sample) -> list[Logprob | None] | None:
    if task.prompt_logprobs is None:
        return None
    return [None, *_logprobs(task, sample.prompt_reports, task.prompt_logprobs)]


def _score(task: Task, sample: Sample) -> Score:
    tokens, logprobs = (
        np.concatenate(part)[-task.continuation :]
        for part in zip(*sample.prompt_reports, strict=True)
    )
    return Score(
        logprob=math.fsum(_written(logprobs[:, 0])),
        tokens=task.continuation,
        is_greedy=bool((tokens[:, 0] == tokens[:, 1]).all()),
    )


def _logprobs(task: Task, reports: Sequence[Report], count: int) -> list[Logprob]:
    if not reports:
        return []
    tokens, logprobs = (np.concatenate(part)[:, : 1 + count] for part in zip(*reports, strict=True))
    entries = []
    for ids, values in zip(tokens.tolist(), _written(logprobs), strict=True):
        others = zip(ids[1:], values[1:], strict=True)
        top = [Logprob(token_id=t, token=task.spell(t), logprob=value) for t, value in others]
        entries.append(
            Logprob(token_id=ids[0], token=task.spell(ids[0]), logprob=values[0], top=top)
        )
    return entries


def _written(logprobs: np.ndarray) -> Any:
    """As lists of the shortest decimals that give back each float32."""
    return np.maximum(logprobs, np.float32(LEAST_LOGPROB)).astype(str).astype(float).tolist()
