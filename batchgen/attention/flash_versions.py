"""Find the best FlashAttention that is installed and works for this model on this GPU."""

import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from batchgen.attention.backend import Backend, Batch, Heads, Rule, plan_on
from batchgen.attention.flash2_backend import Flash2Backend
from batchgen.attention.flash4_backend import Flash4Backend
from batchgen.attention.library import installed_package, log_if_slow
from batchgen.attention.selector import BackendSupport, SelectorConfig, missing_feature
from batchgen.protocol.errors import BatchgenError, brief

log = logging.getLogger("batchgen")

_COMPILING = "FlashAttention is compiling a kernel. It is cached for later runs."


class _Version(NamedTuple):
    backend: type[Backend]
    min_capability: int
    install: str


_VERSIONS = {  # by package, the best first
    "flash-attn-4": _Version(Flash4Backend, 90, "pip install 'batchgen[flash]'"),
    "flash-attn": _Version(Flash2Backend, 80, "see docs/attention.md"),
}


def flash_class(package: str | None) -> type[Backend]:
    """The backend class for `package`, or with None for the best installed version."""
    name = package.split()[0] if package else next(filter(installed_package, _VERSIONS), None)
    return _VERSIONS[name or "flash-attn"].backend


def flash_support(
    config: SelectorConfig, shapes: Sequence[Heads], dtype: torch.dtype, device: torch.device
) -> BackendSupport:
    """The first usable version, or the reason why each one is unusable."""
    problems: list[str] = []
    for name, version in _VERSIONS.items():
        if (package := installed_package(name)) is None:
            continue
        if config.capability < version.min_capability:
            problem = f"it needs sm_{version.min_capability} or newer, not sm_{config.capability}"
        elif lacking := missing_feature(config.features, version.backend.features):
            problem = lacking
        elif failure := _failure(version.backend, shapes, dtype, device, config.features):
            problem = failure
        else:
            if problems:
                log.debug("Using %s, since %s", package, problems[0])
            return BackendSupport(package, None)
        problems.append(f"with {package}, {problem}")
    if not problems:
        name = next(k for k, v in _VERSIONS.items() if config.capability >= v.min_capability)
        problems.append(f"{name} is not installed ({_VERSIONS[name].install})")
    return BackendSupport("FlashAttention", "; ".join(problems))


def _failure(
    kind: type[Backend],
    shapes: Sequence[Heads],
    dtype: torch.dtype,
    device: torch.device,
    features: frozenset[str],
) -> str | None:
    """Run a tiny input: a package may import but not support this GPU, head size or feature."""
    try:
        for heads in shapes:
            backend = kind(heads, dtype, device)
            with log_if_slow(_COMPILING):
                if not _averages_ones(backend, features):
                    return "it gives a wrong result on a small test input"
    except BatchgenError as refusal:
        return str(refusal)
    except Exception as error:  # A build for another PyTorch can fail in any way.
        return f"it fails: {brief(error)}"
    return None


def _averages_ones(backend: Backend, features: frozenset[str]) -> bool:
    """Whether attention over values of 1 gives 1, for a decoding sequence and a prompt."""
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
