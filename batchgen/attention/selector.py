"""Choose the attention backend. Everything here is a pure function of plain data."""

from typing import NamedTuple

from batchgen.config import BACKEND_VARIABLE, BACKENDS, one_of
from batchgen.errors import BatchgenError


class Situation(NamedTuple):
    device: str  # "cpu", "cuda" (NVIDIA) or "other"
    capability: int
    dtype: str
    head_size: int
    features: frozenset[str] = frozenset()  # see `Rule.features`
    deterministic: bool = False
    triton_problem: str | None = None  # what stops our Triton kernels from running
    flash_problem: str | None = None  # what went wrong when flash-attn was tried


class Choice(NamedTuple):
    backend: str
    reason: str
    assisted: bool = False  # whether our kernel takes the parts of a step where it is faster


def obstacle(backend: str, here: Situation) -> str | None:
    """Why `backend` cannot be used, or None if it can."""
    too_wide = (here.head_size > 256, f"it takes heads of up to 256, not {here.head_size}")
    checks = {
        "flash": [
            (here.device != "cuda", "it needs an NVIDIA GPU"),
            (here.capability < 80, f"it needs Ampere (sm_80) or newer, not sm_{here.capability}"),
            (here.dtype == "float32", "it has no float32"),
            ("sinks" in here.features, "it has no attention sinks"),
            too_wide,
            (here.head_size % 8 != 0, f"it takes heads in multiples of 8, not {here.head_size}"),
            (here.flash_problem is not None, here.flash_problem),
        ],
        "triton": [(here.triton_problem is not None, here.triton_problem), too_wide],
        "sdpa": [],
    }[backend]
    reason = next((reason for fails, reason in checks if fails), None)
    if reason is None and here.deterministic and not is_invariant(backend, here):
        return "its results vary with the batch here, which --deterministic forbids"
    return reason


def is_invariant(backend: str, here: Situation) -> bool:
    """Whether a row's bits are the same in any batch."""
    return backend == "triton" or (backend == "sdpa" and here.device == "cpu")


def choose(requested: str | None, here: Situation) -> Choice:
    """Obey or refuse an explicit request. Otherwise take the first backend that can be used."""
    one_of(f"--attention-backend or {BACKEND_VARIABLE}", requested or "auto", ("auto", *BACKENDS))
    obstacles = {backend: obstacle(backend, here) for backend in BACKENDS}
    usable = [backend for backend in BACKENDS if obstacles[backend] is None]
    if requested in BACKENDS:
        if requested not in usable:
            remedy = f"Use {' or '.join(usable)}." if usable else "No backend can be used here."
            why = obstacles[requested]
            raise BatchgenError(f"attention backend {requested} cannot be used: {why}. {remedy}")
        return Choice(requested, "as requested")

    passed_over = BACKENDS[: BACKENDS.index(usable[0])] if usable else BACKENDS
    why = "; ".join(f"{backend}: {obstacles[backend]}" for backend in passed_over)
    if not usable:
        raise BatchgenError(f"no attention backend can be used ({why})")
    if here.device == "cpu":
        return Choice(usable[0], "the backend for CPUs")
    if why:
        return Choice(usable[0], f"fell back from {why}")
    if "triton" not in usable:
        return Choice("flash", "the first choice for 16-bit types")
    return Choice("flash", "for large steps' prompts; triton is faster at the rest", assisted=True)
