"""Find out what the selector needs to know, by asking the platform and trying the backends."""

from collections.abc import Collection, Mapping, Sequence

import torch

from batchgen.attention.backend import Backend, Heads, SpecialHeads
from batchgen.attention.flash_versions import flash_support
from batchgen.attention.flashinfer_backend import PACKAGE, FlashInferBackend
from batchgen.attention.library import installed_package
from batchgen.attention.selector import BackendSupport, SelectorConfig, missing_feature, obstacle
from batchgen.platforms import entry_points
from batchgen.platforms.base import Platform, dtype_name
from batchgen.platforms.entry_points import FAULTS, Plugin, explained
from batchgen.protocol.errors import BatchgenError, shown
from batchgen.protocol.options import BACKENDS, FLASHINFER


def backend_plugins() -> dict[str, Plugin[Backend]]:
    """The built-in FlashInfer backend, followed by the installed plugin backends."""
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
) -> SelectorConfig:
    """Gather the selector's inputs.

    Trying a backend takes time and memory, so FlashAttention and the plugins that the platform
    does not list are tried only if they are among the `candidates`.
    """
    config = SelectorConfig(
        platform.built_in_kind,
        platform.nvidia_capability,
        dtype_name(dtype),
        max(heads.size for heads in shapes),
        features,
        deterministic,
        platform.triton_problem(),
        backends=tuple(platform.backends),
        cpu_kernels_problem=platform.cpu_kernels_problem(),
        special=next((one.description for one in shapes if isinstance(one, SpecialHeads)), None),
    )
    if config.special:
        unfit = {name: BackendSupport(plugin.package, None) for name, plugin in plugins.items()}
        return config._replace(plugins=unfit)  # `obstacle` refuses them all, so none is tried.
    with platform.active():
        if "flash" in candidates and not obstacle("flash", config):
            config = config._replace(flash=flash_support(config, shapes, dtype, platform.device))
        support = {
            name: _plugin_support(plugin, config, shapes, dtype, platform.device)
            if name in candidates or name in platform.backends
            else BackendSupport(plugin.package, "it was not asked for")
            for name, plugin in plugins.items()
        }
    return config._replace(plugins=support)


def _plugin_support(
    plugin: Plugin[Backend],
    config: SelectorConfig,
    shapes: Sequence[Heads],
    dtype: torch.dtype,
    device: torch.device,
) -> BackendSupport:
    backend = plugin.loaded
    if backend is None:
        return BackendSupport(plugin.package, f"it is broken: {plugin.fault}")
    if lacking := missing_feature(config.features, backend.features):
        return BackendSupport(plugin.package, lacking)
    if backend.runs_our_kernel and (problem := obstacle("triton", config)):
        return BackendSupport(plugin.package, problem)
    try:
        made = [backend(heads, dtype, device) for heads in shapes]
    except BatchgenError as refusal:
        return BackendSupport(plugin.package, str(refusal))
    except FAULTS as error:
        return BackendSupport(plugin.package, f"it is broken: {explained(error)}")
    if len({one.page_size for one in made}) > 1:
        return BackendSupport(plugin.package, "its page size differs between this model's layers")
    return BackendSupport(plugin.package, None, all(one.invariant for one in made))
