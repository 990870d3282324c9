"""Our Triton kernel with a user's own variant inlined."""

from abc import abstractmethod

from batchgen.attention.contract import Rule
from batchgen.attention.triton_backend import TritonBackend
from batchgen_kernels.variants import Variant


class VariantBackend(TritonBackend):
    """Define `variant`. If it honours a layer's window or the like, name that in `features`."""

    features: frozenset[str] = frozenset()

    @abstractmethod
    def variant(self, rule: Rule) -> Variant:
        """The change to causal attention for the layer that has this rule."""
