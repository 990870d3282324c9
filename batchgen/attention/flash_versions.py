"""Find the best FlashAttention that is installed and works for this model on this GPU."""

import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from batchgen.attention.backend import Backend, Batch, Heads, Rule, plan_on
from batchgen.attention.flash2_backend import Flash2Backend
from batchgen.attention.flash4_backend import Flash4Backend
from batchgen.attention.library import installed_package, saying_if_slow
from batchgen.attention.selector import Offer, Situation, missing_feature
from batchgen.data.errors import BatchgenError, brief

log = logging.getLogger("batchgen")


class _Version(NamedTuple):
    backend: type[Backend]
    least_capability: int
    install: str


_VERSIONS = {  # by package, the best first
    "flash-attn-4": _Version(Flash4Backend, 90, "pip install 'batchgen[flash]'"),
    "flash-attn": _Version(Flash2Backend, 80, "see docs/attention.md"),
}


def flash_class(package: str | None) -> type[Backend]:
    """The backend for the package that an offer names, or else for the best one installed."""
    name = package.split()[0] if package else next(filter(installed_package, _VERSIONS), None)
    return _VERSIONS[name or "flash-attn"].backend


def flash_offer(
    here: Situation, shapes: Sequence[Heads], dtype: torch.dtype, device: torch.device
) -> Offer:
    """The first version that will do, or what stops each of them."""
    problems: list[str] = []
    for name, version in _VERSIONS.items():
        if (package := installed_package(name)) is None:
            continue
        if here.capability < version.least_capability:
            problem = f"it needs sm_{version.least_capability} or newer, not sm_{here.capability}"
        elif lacking := missing_feature(here.features, version.backend.features):
            problem = lacking
        elif failure := _failure(version.backend, shapes, dtype, device, here.features):
            problem = failure
        else:
            if problems:
                log.info("Taking %s, since %s", package, problems[0])
            return Offer(package, None)
        problems.append(f"with {package}, {problem}")
    if not problems:
        name = next(k for k, v in _VERSIONS.items() if here.capability >= v.least_capability)
        problems.append(f"{name} is not installed ({_VERSIONS[name].install})")
    return Offer("FlashAttention", "; ".join(problems))


def _failure(
    kind: type[Backend],
    shapes: Sequence[Heads],
    dtype: torch.dtype,
    device: torch.device,
    features: frozenset[str],
) -> str | None:
    """A package may import well and still lack this GPU, head size or feature."""
    try:
        for heads in shapes:
            backend = kind(heads, dtype, device)
            with saying_if_slow(
                "FlashAttention is compiling a kernel, and keeps it for later runs"
            ):
                if not _averages_ones(backend, features):
                    return "it gives a wrong result"
    except BatchgenError as refusal:
        return str(refusal)
    except Exception as error:  # A build for another PyTorch can fail in any way.
        return f"it fails: {brief(error)}"
    return None


def _averages_ones(backend: Backend, features: frozenset[str]) -> bool:
    """A decoding sequence and a prompt, whose keys and values are all 1."""
    heads = backend.heads
    q = torch.ones(3, heads.queries, heads.size, dtype=backend.dtype, device=backend.device)
    cache = q.new_full((2, heads.keys, backend.page_size, heads.size), math.nan)
    cache[1, :, :2] = 1
    plan = plan_on(backend.device, backend.plan(Batch.of([1, 2], [2, 2], [[1], [1]]), 3))
    each_head = q[0, :, 0].float()
    rule = Rule(
        1.0,
        window=1 if "window" in features else None,
        soft_cap=1.0 if "soft_cap" in features else None,
        alibi=each_head if "alibi" in features else None,
        sinks=-30 * each_head if "sinks" in features else None,
    )
    return torch.allclose(backend.attend(q, cache, cache, plan, rule), q, atol=0.02)
