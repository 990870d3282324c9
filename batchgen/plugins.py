"""The whole plugin interface: add a device or an attention backend from another package.

docs/plugins.md lists the members that a plugin may rely on. A later release may add fields, and
methods that have a default, so read fields by name.
"""

from typing import TYPE_CHECKING

from batchgen.attention.backend import Backend, Batch, Heads, Plan, Rule
from batchgen.attention.conformance import check_backend
from batchgen.platforms.base import Platform

if TYPE_CHECKING:
    from batchgen.attention.triton_backend import VariantBackend
    from batchgen_kernels.variants import Variant

__all__ = [
    "Backend",
    "Batch",
    "Heads",
    "Plan",
    "Platform",
    "Rule",
    "Variant",
    "VariantBackend",
    "check_backend",
]


def __getattr__(name: str) -> object:
    if name in ("Variant", "VariantBackend"):  # They import Triton, which other plugins can lack.
        from batchgen.attention import triton_backend

        return getattr(triton_backend, name)
    raise AttributeError(f"module 'batchgen.plugins' has no attribute {name!r}")
