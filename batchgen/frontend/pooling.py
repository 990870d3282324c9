"""The input and output processors of a model that embeds or classifies."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np

from batchgen.frontend.input_processor import InputProcessor, PreparedPrompt, PreparedRequest
from batchgen.frontend.prompts.encoder import needs_tokenizer
from batchgen.frontend.prompts.framed_text import FramedTextEncoder
from batchgen.frontend.resolver import ResolvedParams
from batchgen.frontend.tokenizer import Tokenizer
from batchgen.models.base import ModelConfig
from batchgen.protocol.core import CoreOutput, CoreRequest, Task
from batchgen.protocol.errors import RequestError
from batchgen.protocol.logprobs import shortest_decimals, softmax
from batchgen.protocol.options import Options
from batchgen.protocol.pooling import PoolingSpec
from batchgen.protocol.prompt import Chat, Pair, Prompt, Several
from batchgen.protocol.request import Request, Result, Usage, failure_of
from batchgen.protocol.sampling_params import NO_PARAMS, SamplingParams, given

# Of the requests that are tokenised together. The tokenizer takes some 30 bytes for a character.
_BLOCK_CHARACTERS = 2**22
_MIN_NORM = 1e-12  # A vector of zeros stays as it is.


class PoolingInputProcessor(InputProcessor):
    def __init__(
        self,
        options: Options,
        flags: SamplingParams,
        model: ModelConfig,
        context: int,
        tokenizer: Tokenizer | None,
    ) -> None:
        super().__init__(options, flags, model, context, tokenizer, {})
        self._spec = spec = cast(PoolingSpec, model.pooling)
        self._width = spec.width(model.hidden_size)
        self._texts = self.tokenizer and FramedTextEncoder(self.tokenizer, self._encoder, spec)

    def require_chat(self) -> None:
        if not (self.tokenizer and self.tokenizer.chat.exists):  # It needs no cue for a reply.
            super().require_chat()

    def process(self, requests: list[Request]) -> Iterator[PreparedRequest | RequestError]:
        for block in _blocks(requests):
            if self._texts:
                self._texts.prefetch(one for request in block for one in _prompts_of(request))
            for request, params in zip(block, self.resolver.resolve_all(block), strict=True):
                try:
                    yield self._prepare(request, params)
                except RequestError as error:
                    yield error.detached()

    def _prepare(self, request: Request, params: ResolvedParams | RequestError) -> PreparedRequest:
        if isinstance(request.prompt, RequestError):
            raise request.prompt
        if request.images:
            raise RequestError("the model can be given only text, not images", "unsupported")
        if request.params is not NO_PARAMS or request.api:
            self._check(request)
        if isinstance(params, RequestError):
            raise params
        prompts, core_requests, tokens = [], [], 0
        for prompt in _prompts_of(request):
            prompts.append(prepared := self._to_pool(prompt, params.adapter))
            core_requests += prepared.core_requests
            tokens += len(prepared.encoded.tokens)
        return PreparedRequest(request, params, prompts, core_requests, tokens, 0)

    def _check(self, request: Request) -> None:
        labels = len(self._spec.labels)
        gives = "embeddings" if not labels else "scores" if labels == 1 else "labels"
        if request.api and request.api.gives != gives:
            raise RequestError(
                f"the model gives {gives}, so it cannot serve {request.api.name}: give plain rows "
                f"to `batchgen {self._spec.command}`",
                "unsupported",
            )
        if fields := given(request.params).keys() - {"lora"}:
            raise RequestError(
                f"{min(fields)} is only for models that generate. If it is your own data, rename "
                "it or pass --prompt-field.",
                "unsupported",
            )
        if (request.dimensions or 0) > self._width:
            raise RequestError(f"dimensions must be at most {self._width:,} for this model")

    def _to_pool(self, prompt: Prompt, adapter: int) -> PreparedPrompt:
        second_length = unpooled = 0
        if isinstance(prompt, str | Pair):
            if not self._texts:
                raise needs_tokenizer("a text prompt")
            encoded, second_length = self._texts.encode(prompt)
            unpooled = self._texts.unpooled
        else:
            if isinstance(prompt, Chat) and prompt.add_generation_prompt is None:
                prompt = prompt._replace(add_generation_prompt=False)  # No reply will follow.
            encoded = self._encoder.for_pooling(prompt)
        tokens, length = encoded.tokens, len(encoded.tokens)
        while length > 1 and tokens[length - 1] == self._spec.padding_token:
            length -= 1
        span = self._spec.span(length, unpooled)
        request = CoreRequest(
            Task.POOL, tokens, adapter, pooled_span=span, second_length=second_length
        )
        return PreparedPrompt(encoded, [request])


def _blocks(requests: list[Request]) -> Iterator[list[Request]]:
    start = size = 0
    for end, request in enumerate(requests, 1):
        prompt = request.prompt
        texts = prompt if isinstance(prompt, Pair) else (prompt,) if isinstance(prompt, str) else ()
        size += sum(map(len, texts)) or request.size
        if size >= _BLOCK_CHARACTERS or end == len(requests):
            yield requests[start:end]
            start, size = end, 0


def _prompts_of(request: Request) -> Sequence[Any]:
    return request.prompt.prompts if isinstance(request.prompt, Several) else (request.prompt,)


class PoolingOutputProcessor:
    def __init__(self, spec: PoolingSpec) -> None:
        self._spec = spec

    def process(self, finished: list[tuple[PreparedRequest, list[CoreOutput]]]) -> list[Result]:
        """A whole block is converted in one go, since each call of NumPy is slow."""
        pooled = [
            output.pooled
            for _, own in finished
            for output in (sorted(own, key=operator.attrgetter("place")) if len(own) > 1 else own)
        ]
        table = np.frombuffer(b"".join(pooled), np.float32).reshape(len(pooled), -1)
        is_finite = cast(list[bool], np.isfinite(table).all(1).tolist())
        if not all(is_finite):
            table = np.nan_to_num(table, posinf=0, neginf=0)
        spec, results, end = self._spec, [], 0
        values = self._scores(table) if spec.labels else self._vectors(table, spec.dimensions)

        for prepared, own in finished:
            request, rows = prepared.request, slice(end, end := end + len(own))
            if not all(is_finite[rows]):
                fault = (
                    "the result holds NaN or infinity: use --dtype float32, or check the weights"
                )
                results.append(failure_of(request, RequestError(fault, "overflow")))
                continue
            cut = sum([prompt.encoded.cut for prompt in prepared.prompts])
            usage = Usage(prompt_tokens=prepared.tokens, completion_tokens=0, truncated_tokens=cut)
            result = Result(id=request.id, usage=usage, metadata=request.metadata)
            if prepared.params.values["return_token_ids"] and not request.api:
                result.prompt_token_ids = prepared.prompts[0].encoded.tokens.tolist()
            if request.dimensions:
                result.vectors = self._vectors(table[rows], request.dimensions)
            elif not spec.labels:
                result.vectors = values[rows]
            elif request.api:
                result.scores = values[rows]
            elif len(spec.labels) == 1:
                result.score = values[rows.start]
            else:
                result.label = spec.labels[table[rows.start].argmax()]
                result.probs = dict(zip(spec.labels, values[rows.start], strict=True))
            results.append(result)
        return results

    def _vectors(self, table: np.ndarray, dimensions: int | None) -> list[Any]:
        """Each row as float32 bytes. NumPy sums a row in the same order in any table."""
        table = table[:, :dimensions]
        if self._spec.normalize:
            norms = np.sqrt(np.square(table, dtype=np.float64).sum(1, keepdims=True))
            table = table / np.maximum(norms, _MIN_NORM).astype(np.float32)
        return [row.tobytes() for row in table]

    def _scores(self, logits: np.ndarray) -> list[Any]:
        """For each row, its one logit or else its probabilities."""
        labels = logits.shape[1]
        if labels == 1:
            return shortest_decimals(logits[:, 0])
        convert = _sigmoids if self._spec.is_multi_label else softmax
        probabilities = np.array([*map(convert, logits.tolist())], np.float32)
        decimals = np.array(shortest_decimals(probabilities.ravel()))
        return cast(list[Any], decimals.reshape(-1, labels).tolist())


def _sigmoids(logits: list[float]) -> list[float]:
    return [softmax([logit, 0])[0] for logit in logits]
