"""The output processor: from a request's finished sequences to its result."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import repeat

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
    ScoredChoice,
    Usage,
)
from batchgen.engine.choices import ChoiceTree, scored_choices
from batchgen.engine.input_processor import SequenceGroup
from batchgen.runner.logprobs import LogprobsTable
from batchgen.runner.sequence import Sequence
from batchgen.text.replies import Reply

LEAST_LOGPROB = -9999.0  # JSON has no -inf.
_LOGPROB_SETTERS = [
    getattr(Logprob, name).__set__ for name in ("token_id", "token", "logprob", "top")
]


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
        prompt_token_ids=group.prompt.tolist() if group.returns_token_ids else None,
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
    """Each with the number of its tokens that are reasoning."""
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
            logprobs = echoed + _logprobs(group, table, count)[: len(made)]
        reason: FinishReason = "stop" if sequence.outcome == "stop" else "length"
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
    """With the stop string at which its text was cut."""
    if not group.stops:
        return Reply(""), None
    tokens = group.prompt.tolist() + made
    if group.parser:
        pieces, stop = group.stops.pieces(tokens, group.parser.template.tokens)
        return group.parser.parse(group.prompt, made, pieces, has_ended), stop
    pieces, stop = group.stops.pieces(tokens)
    return Reply((group.echo or "") + "".join(piece.text for piece in pieces)), stop


def _prompt_table(sequence: Sequence) -> LogprobsTable:
    return LogprobsTable.of(sequence.prompt_logprobs, sequence.sampling.prompt_logprobs)


def _prompt_logprobs(group: SequenceGroup, sequence: Sequence) -> list[Logprob | None] | None:
    if group.prompt_logprobs is None:
        return None
    return [None, *_logprobs(group, _prompt_table(sequence), group.prompt_logprobs)]


def _score(group: SequenceGroup, sequence: Sequence) -> Score:
    tokens, logprobs = (part[-group.continuation :] for part in _prompt_table(sequence))
    return Score(
        logprob=math.fsum(_written(logprobs[:, 0])),
        tokens=group.continuation,
        is_greedy=bool((tokens[:, 0] == tokens[:, 1]).all()),
    )


def _choices(tree: ChoiceTree, branches: list[Sequence]) -> list[ScoredChoice]:
    logprobs = np.frombuffer(b"".join(one.candidate_logprobs for one in branches), np.float32)
    return scored_choices(tree, _written(logprobs))


def _logprobs(group: SequenceGroup, table: LogprobsTable, count: int) -> list[Logprob]:
    """An entry for each position, with its `count` likeliest tokens.

    A job can have millions. They are filled in a field at a time, by loops that run in C, which is
    several times as fast as a frozen dataclass's constructor.
    """
    width = 1 + count
    tokens = table.tokens[:, :width].ravel().tolist()
    entries = list(map(object.__new__, repeat(Logprob, len(tokens))))
    tops: list[list[Logprob] | None] = [None] * len(tokens)
    tops[::width] = [entries[start + 1 : start + width] for start in range(0, len(tokens), width)]
    logprobs = _written(table.logprobs[:, :width].ravel())
    columns: list[Iterable[object]] = [tokens, map(group.spell, tokens), logprobs, tops]
    for setter, column in zip(_LOGPROB_SETTERS, columns, strict=True):
        deque(map(setter, entries, column), maxlen=0)
    return entries[::width]


def _written(logprobs: np.ndarray) -> list[float]:
    """The shortest decimals that give back each float32."""
    return list(map(float, np.maximum(logprobs, np.float32(LEAST_LOGPROB)).astype(bytes).tolist()))
