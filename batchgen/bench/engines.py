"""What an engine must offer to be measured, and batchgen as such an engine."""

import dataclasses
import inspect
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.nn.functional as F

from batchgen import __version__
from batchgen.attention.backend import Batch, Heads, Rule, plan_on
from batchgen.bench.workloads import TEMPERATURE, BenchRequest
from batchgen.llm import LLM
from batchgen.platforms.base import dtype_name
from batchgen.protocol.options import Options
from batchgen.protocol.request import Logprob, Result
from batchgen.protocol.sampling_params import SamplingParams

T = TypeVar("T")
LOGPROB_VALUE = operator.attrgetter("logprob")


class Generated(NamedTuple):
    prompt: list[int]
    outputs: list[list[int]]
    logprobs: int = 0  # how many tokens came with logprobs, the prompt's included


Generate = Callable[[], list[Generated | None]]  # None is a request that the engine refused


class BenchmarkEngine(ABC):
    version: str
    device: torch.device

    @abstractmethod
    def prepare(self, items: list[BenchRequest]) -> Generate:
        """Empty the prefix cache, and build the engine's arguments. The result runs the items."""

    def linear(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """The engine's float32 linear layer, for a bfloat16 weight."""
        return F.linear(x, weight.float())

    def attention(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor | None:
        """The engine's causal attention on [tokens, heads, size], or None if it is out of reach."""
        return _causal_attention(q, k, v)

    def kernel_errors(self) -> tuple[float | None, float | None]:
        """Of `linear` and `attention`: relative L2 against float64, on normal inputs."""
        generator = torch.Generator().manual_seed(0)

        def normal(*shape: int) -> torch.Tensor:
            return torch.randn(shape, generator=generator, dtype=torch.float32).to(self.device)

        def distance(found: torch.Tensor, exact: torch.Tensor) -> float:
            return float((found - exact).norm() / exact.norm())

        x, weight = normal(256, 4096), normal(4096, 4096).bfloat16()
        q, k, v = (normal(1024, heads, 128) for heads in (32, 8, 8))
        linear = distance(self.linear(x, weight), F.linear(x.double(), weight.double()))
        attended = self.attention(q, k, v)
        if attended is None:
            return linear, None
        return linear, distance(attended, _causal_attention(q.double(), k.double(), v.double()))


def _causal_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return attended[0].transpose(0, 1)


def sampling_params(make: Callable[..., T], items: list[BenchRequest]) -> list[T]:
    """One for each item. Items that ask for the same share an object, as in a user's program."""
    distinct = {repr(item.params): item.params for item in items}
    made = {key: make(**params) for key, params in distinct.items()}
    return [made[repr(item.params)] for item in items]


def in_rounds(
    items: list[BenchRequest], prepare: Callable[[list[BenchRequest]], Generate]
) -> Generate:
    """For an engine with no programs: each turn of all conversations is one call."""
    first_round = prepare([item._replace(follow_ups=()) for item in items])
    if not items[0].follow_ups:
        return first_round

    def generate() -> list[Generated | None]:
        latest = first = cast("list[Generated]", first_round())  # A peer raises if it refuses one.
        made = [answer.outputs[0] for answer in first]
        for turns in zip(*(item.follow_ups for item in items), strict=True):
            histories = (answer.prompt + answer.outputs[0] for answer in latest)
            whole = [
                turn._replace(
                    prompt={"prompt_token_ids": history + turn.prompt["prompt_token_ids"]}
                )
                for history, turn in zip(histories, turns, strict=True)
            ]
            latest = cast("list[Generated]", prepare(whole)())
            made = [own + answer.outputs[0] for own, answer in zip(made, latest, strict=True)]
        return [Generated(answer.prompt, [own]) for answer, own in zip(first, made, strict=True)]

    return generate


class ResolvedOptions(NamedTuple):
    """What batchgen made of `auto`."""

    dtype: str
    device: str
    device_name: str
    batch_invariant: bool
    fp8_activations: bool
    fp8_cache: bool

    def for_peers(self, options: Options) -> Options:
        return dataclasses.replace(options, dtype=self.dtype, device=self.device)


def llm_for(options: Options) -> LLM:
    arguments = inspect.signature(LLM).parameters
    return LLM(**{name: value for name, value in vars(options).items() if name in arguments})


class Batchgen(BenchmarkEngine):
    """It generates through the public `LLM`."""

    def __init__(self, options: Options, has_images: bool = False) -> None:
        self._llm = llm_for(options)
        self._config = self._llm._llm_engine.config
        if has_images and not self._config.model_config.image_problem:
            self._llm._llm_engine.load_tower()  # It counts as loading, as it does for the peers.
        self.version, self.device = f"batchgen {__version__}", self._config.platform.device
        self.dtype = dtype_name(self._config.ops.dtype)
        self.device_name = self._config.platform.describe()
        self.batch_invariant = self._config.batch_invariant
        self._used = False

    @property
    def resolved(self) -> ResolvedOptions:
        device, fp8 = str(self.device), (self._config.ops.fp8_activations, self._config.fp8_cache)
        return ResolvedOptions(self.dtype, device, self.device_name, self.batch_invariant, *fp8)

    def prepare(self, items: list[BenchRequest]) -> Generate:
        if self._used:
            self._llm._core.reset()
        self._used = True
        if items[0].follow_ups:
            return self._conversations(items)
        prompts, params = [item.prompt for item in items], sampling_params(self._params, items)
        return lambda: list(map(_answer, self._llm.generate(prompts, params, use_tqdm=False)))

    def _conversations(self, items: list[BenchRequest]) -> Generate:
        """Through `LLM.map`, so each conversation goes on as soon as it has its answer."""
        turns = [[item, *item.follow_ups] for item in items]
        params = iter(sampling_params(self._params, [turn for own in turns for turn in own]))
        plans = [[(turn.prompt["prompt_token_ids"], next(params)) for turn in own] for own in turns]

        async def converse(row: dict[str, Any], llm: Any) -> dict[str, Any]:
            history, made = [], []
            for question, settings in plans[row["id"]]:
                history += question
                answer = (await llm.generate(history, settings)).outputs[0].token_ids
                history += answer
                made += answer
            return {"answer": Generated(plans[row["id"]][0][0], [made])}

        rows = [{"id": index} for index in range(len(items))]
        return lambda: [row.get("answer") for row in self._llm.map(converse, rows, use_tqdm=False)]

    def _params(self, **fields: Any) -> SamplingParams:
        if "structured_outputs" in fields and self._config.options.load_format == "dummy":
            # Random weights would stay inside one string. This closes it after some ten tokens.
            tokenizer = self._llm._llm_engine.input_processor.tokenizer
            if tokenizer:
                bias = TEMPERATURE * math.log(tokenizer.size / 6)
                fields["logit_bias"] = {tokenizer.encode_bare('"')[-1]: bias}
        return SamplingParams(**fields)

    def linear(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ops = self._config.ops
        with self._config.platform.active():
            layer = ops.linear(weight, None)
            return layer(ops.operand(x, to=layer))

    def attention(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        tokens, heads, size = q.shape
        backend_class = type(next(iter(self._config.backends.values())))
        backend = backend_class(Heads(heads, k.shape[1], size), q.dtype, q.device)
        k, v = (
            x.unflatten(0, (-1, backend.page_size)).transpose(1, 2).contiguous() for x in (k, v)
        )
        plan = backend.plan(Batch.of([tokens], [tokens], [list(range(len(k)))]), tokens)
        with self._config.platform.active():
            k, v = backend.convert_cache(k), backend.convert_cache(v)
            return backend.attend(q, k, v, plan_on(q.device, plan), Rule(size**-0.5))


def _answer(result: Result) -> Generated | None:
    if result.error:
        return None
    lists = [result.prompt_logprobs, *(output.logprobs for output in result.outputs)]
    return Generated(
        result.prompt_token_ids or [],
        [output.token_ids or [] for output in result.outputs],
        sum(_read(entries) for entries in lists if entries),
    )


def _read(entries: Iterable[Logprob | None]) -> int:
    """Read every logprob, as a user would, and count the tokens that have them."""
    least = [min(map(LOGPROB_VALUE, (entry, *(entry.top or ())))) for entry in entries if entry]
    return len(least)
