"""Find the platform that `--device` names, among ours and the plugins'."""

import logging
import re

import torch

from batchgen.platforms import entry_points
from batchgen.platforms.base import DTYPES, PlainPlatform, Platform
from batchgen.platforms.cpu import CpuPlatform
from batchgen.platforms.cuda import CudaPlatform, RocmPlatform
from batchgen.platforms.entry_points import FAULTS, Plugin, explained
from batchgen.protocol.errors import BatchgenError, UsageError, shown

log = logging.getLogger("batchgen")

_BUILT_IN: dict[str, type[Platform]] = {
    "cpu": CpuPlatform,
    "cuda": CudaPlatform,
    "rocm": RocmPlatform,
}


def platform_for(device: str) -> Platform:
    """The platform that `--device` names: ours, a plugin's, or else any that PyTorch knows."""
    plugins = platform_plugins()
    named = _automatic(plugins) if device == "auto" else str(device)
    name, colon, index = named.partition(":")
    examples = ", ".join(["auto", *plugins, "cpu"])
    wrong = UsageError(f"--device must be like {examples} or cuda:1, not {shown(named)}")
    if colon and not re.fullmatch(r"0|[1-9][0-9]?", index):
        raise wrong
    if name == "cuda" and RocmPlatform.is_present():  # PyTorch calls AMD's GPUs cuda too.
        name = "rocm"

    if name in plugins:
        try:
            return _started(name, colon + index, plugins[name])
        except BatchgenError as error:
            if device != "auto":
                raise
            log.warning("Falling back to the CPU: %s", error)
            name = "cpu"
    if name in _BUILT_IN:
        return _BUILT_IN[name](torch.device(_BUILT_IN[name].device_type + colon + index))
    try:
        known = torch.device(named)
    except RuntimeError:
        raise wrong from None
    return PlainPlatform(known)


def platform_plugins() -> dict[str, Plugin[Platform]]:
    return entry_points.load(entry_points.PLATFORMS, Platform, ("auto", *_BUILT_IN), _probe)


def _probe(platform: type[Platform]) -> None:
    if not platform.device_type:
        raise TypeError("it does not set device_type")
    if not platform.is_present():
        return
    torch.device(platform.device_type)
    _check_lists(platform)


def _check_lists(platform: Platform | type[Platform]) -> None:
    if not platform.dtypes or not set(platform.dtypes) <= set(DTYPES):
        raise TypeError(f"its dtypes must be some of {DTYPES}, not {shown(platform.dtypes)}")
    if not platform.backends or not isinstance(platform.backends, tuple | list):
        raise TypeError(f"its backends must be a tuple of names, not {shown(platform.backends)}")


def _automatic(plugins: dict[str, Plugin[Platform]]) -> str:
    """A GPU comes before a plugin, so that installing a package never moves a job off one."""
    for name in ("cuda", "rocm"):
        if _BUILT_IN[name].is_present():
            return name
    present = [name for name, p in plugins.items() if p.loaded and p.loaded.is_present()]
    if len(present) > 1:
        raise BatchgenError(f"{' and '.join(present)} are present: choose one with --device")
    return present[0] if present else "cpu"


def _started(name: str, suffix: str, plugin: Plugin[Platform]) -> Platform:
    subject = f"--device {name} (from {plugin.package})"
    if plugin.loaded is None:
        raise BatchgenError(f"{subject} is broken: {plugin.fault}")
    if not plugin.loaded.is_present():
        raise BatchgenError(f"{subject} is not present on this machine")
    try:
        platform = plugin.loaded(torch.device(plugin.loaded.device_type + suffix))
        _check_lists(platform)
        platform.name()  # Later errors quote it.
    except FAULTS as error:
        why = explained(error)
        raise BatchgenError(f"{subject} cannot start: {why}. Choose another --device.") from None
    platform.plugin_package = plugin.package
    return platform
