"""The heads of a sparse attention layer, with the choice of their backend."""

from batchgen.attention.backend import Backend
from batchgen.attention.sparse import SparseShape
from batchgen.attention.sparse_gathering import CpuSparseBackend, GatheringBackend


class SparseHeads(SparseShape):
    def backend_class(self, name: str) -> type[Backend]:
        if name == "triton":  # Triton is imported only where it is used.
            from batchgen.attention.sparse_triton import TritonSparseBackend

            return TritonSparseBackend
        return CpuSparseBackend if name == "cpu" else GatheringBackend
