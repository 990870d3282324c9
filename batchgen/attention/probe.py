"""Find out what the selector needs to know, by asking the platform and trying the backends."""

from collections.abc import Collection, Mapping, Sequence

import torch

from batchgen.attention.backend import Backend, Heads
from batchgen.attention.flash_versions import flash_offer
from batchgen.attention.flashinfer_backend import PACKAGE, FlashInferBackend
from batchgen.attention.library import installed_package
from batchgen.attention.selector import Offer, Situation, missing_feature, obstacle
from batchgen.data.errors import BatchgenError, shown
from batchgen.data.options import BACKENDS, FLASHINFER
from batchgen.platforms import entry_points
from batchgen.platforms.base import Platform, dtype_name
from batchgen.platforms.entry_points import FAULTS, Plugin, explained


def backend_plugins() -> dict[str, Plugin[Backend]]:
    """Those that are installed, after our own for FlashInfer."""
    reserved = ("auto", *BACKENDS, FLASHINFER)
    found = entry_points.load(entry_points.BACKENDS, Backend, reserved, _check_plugin)  # type: ignore[type-abstract]
    return {FLASHINFER: Plugin(installed_package(PACKAGE) or PACKAGE, FlashInferBackend), **found}


def _check_plugin(backend: type[Backend]) -> None:
    if type(backend.page_size) is not int or backend.page_size < 1:
        raise TypeError(f"its page_size must be 1 or more, not {shown(backend.page_size)}")
    if backend.runs_our_kernel and backend.page_size % 64:  # A tile must lie within a page.
        raise TypeError(f"its page_size must be a multiple of 64, not {backend.page_size}")
    if not isinstance(backend.features, set | frozenset):
        raise TypeError(f"its features must be a set of names, not {shown(backend.features)}")


def probe_backends(
    platform: Platform,
    dtype: torch.dtype,
    shapes: Sequence[Heads],
    features: frozenset[str],
    deterministic: bool,
    plugins: Mapping[str, Plugin[Backend]],
    candidates: Collection[str],
) -> Situation:
    """Trying a backend takes time and memory, so FlashAttention and the plugins that the
    platform does not list are tried only if they are among the `candidates`.
    """
    here = Situation(
        platform.built_in_kind,
        platform.nvidia_capability,
        dtype_name(dtype),
        max(heads.size for heads in shapes),
        features,
        deterministic,
        platform.triton_problem(),
        backends=tuple(platform.backends),
    )
    with platform.active():
        if "flash" in candidates and not obstacle("flash", here):
            here = here._replace(flash=flash_offer(here, shapes, dtype, platform.device))
        offers = {
            name: _offer(plugin, here, shapes, dtype, platform.device)
            if name in candidates or name in platform.backends
            else Offer(plugin.package, "it was not asked for")
            for name, plugin in plugins.items()
        }
    return here._replace(plugins=offers)


def _offer(
    plugin: Plugin[Backend],
    here: Situation,
    shapes: Sequence[Heads],
    dtype: torch.dtype,
    device: torch.device,
) -> Offer:
    backend = plugin.loaded
    if backend is None:
        return Offer(plugin.package, f"it is broken: {plugin.fault}")
    if lacking := missing_feature(here.features, backend.features):
        return Offer(plugin.package, lacking)
    if backend.runs_our_kernel and (problem := obstacle("triton", here)):
        return Offer(plugin.package, problem)
    try:
        made = [backend(heads, dtype, device) for heads in shapes]
    except BatchgenError as refusal:
        return Offer(plugin.package, str(refusal))
    except FAULTS as error:
        return Offer(plugin.package, f"it is broken: {explained(error)}")
    if len({one.page_size for one in made}) > 1:
        return Offer(plugin.package, "its page size differs between this model's layers")
    return Offer(plugin.package, None, all(one.invariant for one in made))
