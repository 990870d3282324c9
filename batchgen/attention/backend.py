"""The attention backend interface, and the records that a backend is given.

Queries are packed, [tokens, heads, size], one sequence after another and then padding. Keys and
values are always read from the cache, [pages, key heads, page size, size], where this step's have
already been written. A slot that was never written may hold anything, NaN included.

Plugins see these records, so none is a tuple: a new field must not break code that unpacks one.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

import numpy as np
import torch

Array = TypeVar("Array")

GRAPH_TOKENS = 4096  # A larger step gets a CUDA graph only with a small model and our kernel.
FEATURES = frozenset({"window", "soft_cap", "alibi", "sinks"})  # the optional fields of a `Rule`


@dataclass(frozen=True, order=True)
class Heads:
    queries: int
    keys: int
    size: int

    @property
    def group(self) -> int:
        return self.queries // self.keys

    @property
    def value_size(self) -> int:
        """If it is less than `size`, a value is the start of its key, and is not stored apart."""
        return self.size

    def __iter__(self) -> Iterator[int]:
        """Unpack as (queries, keys, size)."""
        return iter((self.queries, self.keys, self.size))


@dataclass(frozen=True)
class SpecialHeads(Heads, ABC):
    """A cache that is not plain keys and values, so that only backends written for it can read it.

    Attributes:
        description: what other backends lack, for messages, such as "latent attention".
    """

    description: ClassVar[str]

    @abstractmethod
    def backend_class(self, name: str) -> type["Backend"]:
        """What stands in for the backend `triton`, `cpu` or `sdpa`. Its pages hold 64 tokens."""


@dataclass(frozen=True)
class Rule:
    """How one layer scores its keys. Attention is always causal."""

    scale: float
    window: int | None = None  # how many keys a query sees, its own included
    soft_cap: float | None = None
    alibi: torch.Tensor | None = None  # float32 [heads]: slopes
    sinks: torch.Tensor | None = None  # float32 [heads]: logits that carry no value
    # For an FP8 cache, float32 [key heads] for keys and for values. None is 1. It is internal.
    cache_scales: tuple[torch.Tensor, torch.Tensor] | None = None

    @property
    def features(self) -> frozenset[str]:
        return frozenset(name for name in FEATURES if getattr(self, name) is not None)


@dataclass(frozen=True)
class Batch:
    """One step's sequences, as integer arrays on the host."""

    counts: np.ndarray  # [sequences]: queries
    lengths: np.ndarray  # [sequences]: keys, this step's included
    first_page: np.ndarray  # [sequences]: where its pages start in `pages`
    pages: np.ndarray

    @classmethod
    def of(cls, counts: list[int], lengths: list[int], pages: list[list[int]]) -> "Batch":
        sizes = np.array([len(own) for own in pages])
        table = np.fromiter(itertools.chain.from_iterable(pages), np.int32, sizes.sum())
        return cls(np.array(counts), np.array(lengths), np.cumsum(sizes) - sizes, table)

    @property
    def decoding(self) -> int:
        """How many of the leading sequences have one query."""
        return int(np.argmax(np.append(self.counts, 2) > 1))

    def part(self, which: slice) -> "Batch":
        return Batch(self.counts[which], self.lengths[which], self.first_page[which], self.pages)


@dataclass(frozen=True)
class Plan(Generic[Array]):
    """A backend's metadata for one step. The runner moves `arrays` to the device."""

    arrays: tuple[Array, ...]
    constants: tuple[int, ...] = ()


class Backend(ABC):
    """Attention for one shape of heads. Its constructor raises `BatchgenError` to refuse a case.

    Attributes:
        page_size: the tokens in a page of the cache.
        cache_parts: the tensors in a layer's cache, each with pages of `page_shape`.
        features: the optional fields of `Rule` that it supports. Others are never set.
        invariant: whether a token's bits are the same in any step.
        runs_our_kernel: whether it needs a device on which batchgen's Triton kernels run.
    """

    page_size = 64
    cache_parts = 2  # keys and values
    features: frozenset[str] = frozenset()
    invariant = False
    runs_our_kernel = False
    pads_with_zeros = False  # internal: whether rows of zeros may be added to any array of a plan

    def __init__(self, heads: Heads, dtype: torch.dtype, device: torch.device) -> None:
        self.heads, self.dtype, self.device = heads, dtype, device

    def can_replay(self, batch: Batch) -> bool:
        """Whether a graph of this step would serve any step with a plan of the same shapes."""
        return False

    @abstractmethod
    def plan(self, batch: Batch, tokens: int) -> Plan[np.ndarray]:
        """Describe a step once for all layers. `tokens` includes padding if `can_replay`."""

    @abstractmethod
    def attend(
        self,
        q: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        plan: Plan[torch.Tensor],
        rule: Rule,
    ) -> torch.Tensor:
        """Run one layer's attention. The result is contiguous, and shaped like `q`."""

    def replan(self, plan: Plan[np.ndarray], batch: Batch) -> Plan[np.ndarray] | None:
        """`plan` moved to `batch`'s pages, or None to plan again. Nothing else differs."""
        return None

    def page_shape(self) -> tuple[int, ...]:
        """The shape of one page of keys, or of values."""
        return self.heads.keys, self.page_size, self.heads.size

    def page_dtype(self) -> torch.dtype:
        """The type of such a page's elements. It is internal."""
        return self.dtype

    def index_shape(self) -> tuple[int, ...] | None:
        """The shape of a page of an indexer's keys, if the layer has any. It is internal."""
        return None

    def convert_cache(self, cache: torch.Tensor) -> torch.Tensor:
        """Convert pages of [key heads, page size, size] to `page_shape`, for conformance checks."""
        return cache

    def plain_cache(self, pages: torch.Tensor) -> torch.Tensor:
        """The inverse of `convert_cache`. It is internal, and never asked of a plugin."""
        return pages


def plan_on(device: torch.device, plan: Plan[np.ndarray]) -> Plan[torch.Tensor]:
    """Copy a plan to the device, for checks that run a backend without the runner."""
    arrays = tuple(torch.from_numpy(array.copy()).to(device) for array in plan.arrays)
    return Plan(arrays, plan.constants)


def power_of_two(size: int, minimum: int) -> int:
    return max(minimum, 1 << (size - 1).bit_length())
