"""The output processor: from the core outputs of finished requests to their results."""

import itertools
import math
import operator
from collections.abc import Callable, Iterator
from typing import cast

import numpy as np
from msgspec import Struct

from batchgen.frontend.input_processor import PreparedPrompt, PreparedRequest
from batchgen.frontend.prompts.choice_tree import scored_choices
from batchgen.frontend.replies.parser import Reply
from batchgen.frontend.replies.stops import StopFilter
from batchgen.frontend.tokenizer import Tokenizer
from batchgen.protocol.core import CoreOutput, CoreRequest, StopRule
from batchgen.protocol.errors import RequestError
from batchgen.protocol.logprobs import logprob_list, shortest
from batchgen.protocol.request import (
    FinishReason,
    Logprob,
    Output,
    Request,
    Result,
    Score,
    Usage,
    failure_of,
)

_NO_SPELLINGS: dict[int, str] = {}


class _Sequence(Struct, frozen=True, gc=False):
    """A finished sequence, with its logprobs as Python's numbers."""

    request: CoreRequest
    output: CoreOutput
    # Each is row after row: a position's own token, and then the likeliest.
    prompt_table: list[Logprob]
    output_table: list[Logprob]
    candidate_logprobs: list[float]


class OutputProcessor:
    def __init__(
        self, tokenizer: Tokenizer | None, stop_filter: Callable[[StopRule], StopFilter]
    ) -> None:
        self._tokenizer, self._stop_filter = tokenizer, stop_filter
        self._spell: Callable[[int], str | None] = (
            tokenizer.spell if tokenizer else _NO_SPELLINGS.get
        )

    def process(self, finished: list[tuple[PreparedRequest, list[CoreOutput]]]) -> list[Result]:
        """Each request comes with all its outputs, in any order."""
        requests, outputs = [], []
        for prepared, own in finished:
            requests += prepared.core_requests
            outputs += sorted(own, key=operator.attrgetter("place")) if len(own) > 1 else own
        sequences = self._with_logprobs(requests, outputs)
        return [
            self._result(prepared, [*itertools.islice(sequences, len(own))])
            for prepared, own in finished
        ]

    def _result(self, prepared: PreparedRequest, sequences: list[_Sequence]) -> Result:
        request, values = prepared.request, prepared.params.values
        outputs, start = [], 0
        prompt_tokens = completion_tokens = truncated_tokens = reasoning_tokens = 0
        for sequence in sequences:
            if isinstance(error := sequence.output.outcome, RequestError):
                if error.code == "overflow" and values.get("bad_words"):  # Both leave no token.
                    error = RequestError(f"bad_words left no token to draw, or {error}", error.code)
                return failure_of(request, error)
            completion_tokens += len(sequence.output.tokens)
        for prompt in prepared.prompts:
            own = sequences[start : start + len(prompt.core_requests)]
            start += len(own)
            prompt_tokens += len(prompt.encoded.tokens)
            truncated_tokens += prompt.encoded.cut
            if not (prompt.encoded.continuation or prompt.choices):
                for index in range(len(own)):
                    output, reasoning_length = self._output(prepared, prompt, own, index)
                    outputs.append(output)
                    reasoning_tokens += reasoning_length

        usage = Usage(
            prompt_tokens=prompt_tokens,
            completion_tokens=completion_tokens,
            truncated_tokens=truncated_tokens,
            reasoning_tokens=reasoning_tokens,
        )
        result = Result(id=request.id, outputs=outputs, usage=usage, metadata=request.metadata)
        prompt, first = prepared.prompts[0], sequences[0]
        if request.returns_prompt:
            result.prompt = prompt.encoded.text
        if values["return_token_ids"]:
            result.prompt_token_ids = _prompt_ids(request, prompt)
        if (top := values.get("prompt_logprobs")) is not None:
            result.prompt_logprobs = [None, *_prompt_logprobs(first, top)]
        if length := prompt.encoded.continuation:
            result.score = _score(first, length)
        if prompt.choices:
            logprobs = [value for sequence in sequences for value in sequence.candidate_logprobs]
            result.choices = scored_choices(prompt.choices, logprobs)
            result.choice = max(result.choices, key=lambda one: one.logprob).text
        return result

    def _output(
        self,
        prepared: PreparedRequest,
        prompt: PreparedPrompt,
        samples: list[_Sequence],
        index: int,
    ) -> tuple[Output, int]:
        """One of a prompt's outputs, and how many of its tokens are reasoning."""
        sequence, values = samples[index], prepared.params.values
        tokens, reason = sequence.output.tokens.tolist(), sequence.output.outcome
        output = Output(text=None, finish_reason=cast(FinishReason, reason), index=index)
        if values["return_token_ids"] or not self._tokenizer:
            output.token_ids = tokens
        top = values.get("logprobs")
        if top is not None and prompt.echo is not None:
            token = prompt.encoded.tokens[0]
            opening = Logprob(token_id=token, token=self._spell(token), logprob=None, top=[])
            output.logprobs = [opening, *_prompt_logprobs(samples[0], top)]
            output.logprobs += logprob_list(sequence.output_table, 1 + top, top)
        elif top is not None and tokens:
            output.logprobs = logprob_list(sequence.output_table, 1 + top, top)
        if reason == "stop":
            output.stop_reason = prepared.params.stop_reasons.get(tokens[-1])
        if not self._tokenizer:
            return output, 0

        reply, stop = self._reply(prepared, prompt, sequence, tokens)
        output.text, output.reasoning = reply.text, reply.reasoning
        output.tool_calls, output.warning = reply.tool_calls, reply.warning
        if reply.tool_calls and reason == "stop":
            output.finish_reason = "tool_calls"
        if stop is not None:
            output.stop_reason = stop
        return output, reply.reasoning_tokens

    def _reply(
        self,
        prepared: PreparedRequest,
        prompt: PreparedPrompt,
        sequence: _Sequence,
        made: list[int],
    ) -> tuple[Reply, str | int | None]:
        """The reply, and the stop string that cut it, if any."""
        prompt_tokens, sampling = prompt.encoded.tokens, sequence.request.sampling
        include_stop = prepared.params.values.get("include_stop_str_in_output", False)
        stops = self._stop_filter(sampling.stop).for_output(
            len(prompt_tokens), sampling.min_tokens, include_stop
        )
        tokens = prompt_tokens + sequence.output.tokens
        if parser := prompt.parser:
            pieces, stop = stops.pieces(tokens, parser.tokens_apart)
            return parser.parse(
                prompt_tokens, made, pieces, sequence.output.outcome == "stop"
            ), stop
        pieces, stop = stops.pieces(tokens)
        return Reply((prompt.echo or "") + "".join(piece.text for piece in pieces)), stop

    def _with_logprobs(
        self, requests: list[CoreRequest], outputs: list[CoreOutput]
    ) -> Iterator[_Sequence]:
        """All the logprobs of a block are converted in one go, as each call of NumPy is slow."""
        tables = b"".join([output.prompt_logprobs + output.logprobs for output in outputs])
        pairs = np.frombuffer(tables, np.int32).reshape(-1, 2)  # a token, and its logprob's bits
        token_ids, logprobs = pairs[:, 0].tolist(), shortest(pairs[:, 1].view(np.float32))
        entries = [*map(Logprob, token_ids, map(self._spell, token_ids), logprobs)]
        candidates = shortest(
            np.frombuffer(b"".join([o.candidate_logprobs for o in outputs]), np.float32)
        )
        end = candidates_end = 0
        for request, output in zip(requests, outputs, strict=True):
            start, middle = end, end + len(output.prompt_logprobs) // 8
            end = middle + len(output.logprobs) // 8
            candidates_start = candidates_end
            candidates_end += len(output.candidate_logprobs) // 4
            yield _Sequence(
                request,
                output,
                entries[start:middle],
                entries[middle:end],
                candidates[candidates_start:candidates_end],
            )


def _prompt_logprobs(sequence: _Sequence, top: int) -> list[Logprob]:
    scoring = sequence.request.scoring
    return logprob_list(sequence.prompt_table, 1 + (scoring.top if scoring else top), top)


def _prompt_ids(request: Request, prompt: PreparedPrompt) -> list[int]:
    """Reuse the request's own ids if it has them: each new Python integer takes 32 bytes."""
    is_changed = prompt.encoded.cut or prompt.encoded.continuation or prompt.choices
    if type(request.prompt) is tuple and not is_changed:
        return list(cast("tuple[int, ...]", request.prompt))
    return prompt.encoded.tokens.tolist()


def _score(sequence: _Sequence, length: int) -> Score:
    """Of the prompt's last `length` tokens."""
    width = 1 + (sequence.request.scoring.top if sequence.request.scoring else 0)
    table = sequence.prompt_table[-length * width :]
    own, likeliest = table[::width], table[1::width]
    return Score(
        logprob=math.fsum(cast(float, entry.logprob) for entry in own),
        tokens=length,
        is_greedy=[entry.token_id for entry in own] == [entry.token_id for entry in likeliest],
    )
