"""Choose the attention backend. Everything here is a pure function of plain data."""

from collections.abc import Mapping, Set
from typing import NamedTuple

from batchgen.protocol.errors import BatchgenError
from batchgen.protocol.options import BACKEND_VARIABLE, BACKENDS, FLASHINFER, one_of

_FEATURE_NAMES = {
    "window": "sliding window",
    "soft_cap": "soft cap",
    "alibi": "ALiBi",
    "sinks": "attention sinks",
}


class BackendSupport(NamedTuple):
    """Whether another package's backend can run this model on this device."""

    package: str
    obstacle: str | None  # why the backend cannot be used, or None if it can
    invariant: bool = False  # whether it is batch-invariant


class SelectorConfig(NamedTuple):
    """The facts about the device and the model that decide the backend."""

    device: str  # "cpu", "cuda" (NVIDIA) or "other"
    capability: int
    dtype: str
    head_size: int
    features: frozenset[str] = frozenset()  # see `Rule.features`
    deterministic: bool = False
    triton_problem: str | None = None  # what stops our Triton kernels from running
    flash: BackendSupport = BackendSupport("FlashAttention", None)  # for the best installed version
    backends: tuple[str, ...] = ("flash", "triton", "sdpa")  # the platform's, the best first
    plugins: Mapping[str, BackendSupport] = {}
    cpu_kernels_problem: str | None = "it needs a CPU"  # what stops our C kernels from running
    special: str | None = None  # the description of the model's `SpecialHeads`, if it has any


class BackendChoice(NamedTuple):
    backend: str
    reason: str
    assisted: bool = False  # whether our kernel takes the parts of a step where it is faster
    package: str | None = None  # with its version, if the kernels are a library's


def obstacle(backend: str, config: SelectorConfig) -> str | None:
    """Why `backend` cannot be used, or None if it can."""
    if config.special and backend not in ("triton", "cpu", "sdpa"):
        return f"it has no {config.special}"
    if backend in ("flash", FLASHINFER) and (unfit := _unfit_device(config)):
        return unfit
    if backend in BACKENDS:
        reason = _built_in_obstacle(backend, config)
    else:
        reason = (
            config.plugins[backend].obstacle if backend in config.plugins else "it is not installed"
        )
    if reason is None and config.deterministic and not is_invariant(backend, config):
        return "its results depend on the batch here, which --deterministic forbids"
    return reason


def _built_in_obstacle(backend: str, config: SelectorConfig) -> str | None:
    size = 0 if config.special else config.head_size  # Special backends check their own sizes.
    checks = {
        "flash": [
            (config.dtype == "float32", "it has no float32"),
            (size > 256, f"it takes head sizes up to 256, not {size}"),
            (size % 8 != 0, f"it takes head sizes in multiples of 8, not {size}"),
            (config.flash.obstacle is not None, config.flash.obstacle),
        ],
        "triton": [
            (config.triton_problem is not None, config.triton_problem),
            (size > 512, f"it takes head sizes up to 512, not {size}"),
        ],
        "cpu": [
            (config.cpu_kernels_problem is not None, config.cpu_kernels_problem),
            (size > 1024, f"it takes head sizes up to 1,024, not {size}"),
        ],
        "sdpa": [],
    }[backend]
    unlisted = None if backend in config.backends else "this device does not support it"
    return next((reason for fails, reason in checks if fails), unlisted)


def _unfit_device(config: SelectorConfig) -> str | None:
    """Why the attention libraries cannot run on this device, or None if they can."""
    if config.device != "cuda":
        return "it needs an NVIDIA GPU"
    if config.capability < 80:
        return f"it needs Ampere (sm_80) or newer, not sm_{config.capability}"
    return None


def missing_feature(needed: Set[str], offered: Set[str]) -> str | None:
    names = [_FEATURE_NAMES.get(name, name) for name in sorted(needed - offered)]
    return f"it has no {' or '.join(names)}" if names else None


def is_invariant(backend: str, config: SelectorConfig) -> bool:
    """Whether the backend is batch-invariant: a row gets the same bits in any batch."""
    if backend in config.plugins:
        return config.plugins[backend].invariant
    return backend in ("triton", "cpu") or (backend == "sdpa" and config.device == "cpu")


def choose(requested: str | None, config: SelectorConfig) -> BackendChoice:
    """Obey or refuse an explicit request. Otherwise take the platform's first usable backend.

    A plugin's backend that the platform does not list is used only on request, as it may compute
    something other than the model's own attention.
    """
    choice = _choose(requested, config)
    if choice.backend == "flash":
        package = config.flash.package
    elif choice.backend == FLASHINFER:
        package = config.plugins[FLASHINFER].package
    else:
        return choice
    return choice._replace(reason=f"{package}, {choice.reason}", package=package)


def _choose(requested: str | None, config: SelectorConfig) -> BackendChoice:
    source = f"--attention-backend or {BACKEND_VARIABLE}"
    requested = one_of(source, requested or "auto", ("auto", *BACKENDS, *config.plugins))
    usable = [backend for backend in config.backends if obstacle(backend, config) is None]
    if requested != "auto":
        if why := obstacle(requested, config):
            remedy = f"Use {' or '.join(usable)}." if usable else "No backend can be used here."
            raise BatchgenError(f"attention backend {requested} cannot be used: {why}. {remedy}")
        return BackendChoice(requested, "as requested")

    passed_over = config.backends[: config.backends.index(usable[0])] if usable else config.backends
    why = "; ".join(f"{backend}: {obstacle(backend, config)}" for backend in passed_over)
    if not usable:
        raise BatchgenError(f"no attention backend can be used ({why})")
    if config.device == "cpu":  # Start-up has a line of its own for missing kernels.
        return BackendChoice(usable[0], "the backend for CPUs")
    if why:
        return BackendChoice(usable[0], f"fell back from {why}")
    if usable[0] != "flash":
        return BackendChoice(usable[0], "the first choice on this device")
    if "triton" not in usable:
        return BackendChoice("flash", "the first choice for 16-bit types")
    return BackendChoice("flash", "for long prompts; triton is faster at the rest", assisted=True)
