"""Read a layer's tensors, as each format stores them, into a `Quantized`.

    format               codes                                  scales and zeros
    AWQ                  qweight [inputs, words of outputs]     scales, qzeros [groups, ...]
    GPTQ                 qweight [words of inputs, outputs]     the same, and g_idx
    compressed-tensors   weight_packed, or weight               weight_scale, weight_zero_point
    FP8, ModelOpt        weight                                 weight_scale or weight_scale_inv
    gpt-oss              *_blocks                               *_scales

A word is an int32 that holds several codes, the lowest first.
"""

from dataclasses import replace

import torch

from batchgen.data.errors import BatchgenError
from batchgen.models.loader.checkpoint import StoredCheckpoint
from batchgen.models.quantization.config import MXFP4, NVFP4, Quantization, Scheme
from batchgen.ops.quantized import BITS, Quantized, packed, unpacked

FP8 = torch.float8_e4m3fn
# What serves only to quantise activations and the cache, or repeats the config.
UNHEEDED_TENSORS = (
    *(f".{of}_{what}" for of in ("input", "output", *"qkv") for what in ("scale", "zero_point")),
    ".input_global_scale",
    ".activation_scale",
    ".prob_scale",
    ".weight_shape",
)
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of its eight outputs lies
_LARGEST_EXPONENT = 252  # Above it, MXFP4's largest code overflows float32.


def group_count(name: str, scheme: Scheme, inputs: int) -> int:
    """Only a block of FP8 may be cut short."""
    size = scheme.group_size or inputs
    if inputs % size and not scheme.block_rows:
        raise BatchgenError(
            f"the group size {size} does not divide the {inputs:,} inputs of {name}"
        )
    return -(-inputs // size)


def is_quantized(checkpoint: StoredCheckpoint, name: str) -> bool:
    if checkpoint.has(name + ".weight"):
        return checkpoint.peek(name + ".weight").element_size() == 1
    return checkpoint.has(name + ".qweight") or checkpoint.has(name + ".weight_packed")


class LayerReader:
    def __init__(
        self,
        checkpoint: StoredCheckpoint,
        quantization: Quantization,
        name: str,
        shape: tuple[int, int],
    ) -> None:
        self._checkpoint, self._quantization, self._name = checkpoint, quantization, name
        self._outputs, self._inputs = shape

    def read(self) -> Quantized:
        if self._has("qweight"):
            return self._awq_or_gptq()
        part = "weight_packed" if self._has("weight_packed") else "weight"
        dtype = self._peek(part).dtype
        if dtype in (torch.int32, torch.int8):
            return self._compressed_integers(part, dtype)
        return self._fp4(part) if dtype == torch.uint8 else self._fp8()

    def _awq_or_gptq(self) -> Quantized:
        is_awq, outputs, inputs = self._quantization.method == "awq", self._outputs, self._inputs
        bits = 8 if not is_awq and self._peek("qweight").shape[:1] == (inputs // 4,) else 4
        scheme, groups = self._scheme(f"int{bits}", self._peek("scales").shape[:1])

        def by_output(part: str, rows: int) -> torch.Tensor:
            codes = self._words(part, rows, outputs, bits)
            return (
                codes.unflatten(1, (-1, 8))[:, :, _AWQ_PLACES].flatten(1) if is_awq else codes
            ).T

        if is_awq:
            codes = by_output("qweight", inputs)
        else:
            codes = self._words("qweight", outputs, inputs, bits, transposed=True)
        zeros = (by_output("qzeros", groups) + self._quantization.zero_offset) & (2**bits - 1)
        scales = self._scales("scales", groups, outputs).T
        return self._integers(scheme, codes, scales, zeros, "g_idx")

    def _compressed_integers(self, part: str, dtype: torch.dtype) -> Quantized:
        outputs, inputs, in_words = self._outputs, self._inputs, dtype == torch.int32
        bits = 4 if in_words and self._peek(part).shape[1:] != (-(-inputs // 4),) else 8
        if not in_words and all(s.kind != "int8" for s in self._quantization.schemes):
            bits = 4  # Narrow codes may each have a byte.
        scheme, groups = self._scheme(f"int{bits}", self._peek("weight_scale").shape[1:])

        def unsigned(signed: torch.Tensor) -> torch.Tensor:
            return signed.view(torch.uint8).add(2 ** (bits - 1))

        if in_words:
            codes = self._words(part, outputs, inputs, bits)
        else:
            codes = unsigned(self._take(part, outputs, inputs, dtype=dtype))
        zeros, point = None, "weight_zero_point"
        if self._has(point) or not scheme.symmetric:
            if self._peek(point).dtype == torch.int32:
                zeros = self._words(point, groups, outputs, bits, transposed=True).T
            else:
                zeros = unsigned(self._by_group(point, groups, torch.int8))
        scales = _finite(self._name, self._by_group("weight_scale", groups))
        return self._integers(scheme, codes, scales, zeros, "weight_g_idx")

    def _integers(
        self,
        scheme: Scheme,
        codes: torch.Tensor,
        scales: torch.Tensor,
        zeros: torch.Tensor | None,
        group_index: str,
    ) -> Quantized:
        """Act-order scatters a group's columns. Sorting them makes each group one run again."""
        size, order = scheme.group_size or self._inputs, None
        if self._has(group_index):
            owners = self._take(group_index, self._inputs, dtype=torch.int32)
            in_runs = torch.arange(self._inputs, dtype=torch.int32, device=owners.device) // size
            if not torch.equal(owners, in_runs):
                order = owners.argsort(stable=True).int()
                if not torch.equal(owners[order], in_runs):
                    raise BatchgenError(
                        f"{self._name}.{group_index} does not give each group {size} inputs"
                    )
                codes = codes[:, order]
        weight = Quantized(
            kind=scheme.kind,
            codes=packed(codes, BITS[scheme.kind]).contiguous(),
            group_size=size,
            zeros=None if zeros is None else zeros.contiguous(),
            order=order,
        )
        return with_scales(weight, scales)

    def _fp8(self) -> Quantized:
        part = "weight_scale_inv" if self._quantization.method == "fp8" else "weight_scale"
        part = "weight_scale" if self._has("weight_scale") else part
        found = self._peek(part).shape
        scheme, groups = self._scheme("fp8", found[len(found) // 2 :][:1])
        codes = self._take("weight", self._outputs, self._inputs, dtype=FP8)
        if scheme.block_rows:
            rows = -(-self._outputs // scheme.block_rows)
            shape = (rows, 1, groups, 1) if len(found) == 4 else (rows, groups)
            scales = self._take(part, *shape).view(rows, groups)
        else:
            scales = self._by_group(part, 1)
        self._checkpoint.drop_if_zero(f"{self._name}.weight_zero_point")
        return fp8(self._name, scheme, codes, scales)

    def _fp4(self, part: str) -> Quantized:
        is_mx = self._peek("weight_scale").dtype == torch.uint8
        scheme, groups = self._scheme("mxfp4" if is_mx else "nvfp4", ())
        codes = self._take(part, self._outputs, self._inputs // 2, dtype=torch.uint8)
        dtype = torch.uint8 if is_mx else FP8
        scales = self._take("weight_scale", self._outputs, groups, dtype=dtype)
        if scheme == MXFP4:
            return mxfp4(self._name, codes, scales)
        if part == "weight":
            overall = self._by_group("weight_scale_2", 1).float()
        else:  # compressed-tensors divides by its scale, where ModelOpt multiplies.
            overall = 1 / self._by_group("weight_global_scale", 1).float()
        return Quantized(
            kind=NVFP4.kind,
            codes=codes,
            group_size=16,
            scales=_finite(self._name, scales).view(torch.uint8),
            row_scales=_finite(self._name, overall),
        )

    def _scheme(self, kind: str, stored_groups: tuple[int, ...]) -> tuple[Scheme, int]:
        """The config's scheme that fits what is stored, and how many groups a row has."""
        schemes = [scheme for scheme in self._quantization.schemes if scheme.kind == kind]
        if not schemes:
            raise BatchgenError(f"{self._name} is stored as {kind}, which its config does not name")

        def misfit(scheme: Scheme) -> tuple[bool, bool]:
            groups = -(-self._inputs // (scheme.group_size or self._inputs))
            return (groups,) != (tuple(stored_groups) or (1,)), not scheme.symmetric

        scheme = min(schemes, key=misfit)
        return scheme, group_count(self._name, scheme, self._inputs)

    def _words(
        self, part: str, rows: int, columns: int, bits: int, transposed: bool = False
    ) -> torch.Tensor:
        """uint8 [rows, columns], from words that run along the columns."""
        shape = (rows, -(-columns * bits // 32))
        words = self._take(part, *(shape[::-1] if transposed else shape), dtype=torch.int32)
        in_bytes = (words.T if transposed else words).flatten().view(torch.uint8).view(rows, -1)
        return unpacked(in_bytes, bits)[:, :columns]

    def _by_group(self, part: str, groups: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        """[outputs, groups]. With one group, a single number may stand for all the rows."""
        shape: tuple[int, ...] = self._peek(part).shape
        if groups > 1 or shape not in ((), (1,), (1, 1), (self._outputs,)):
            shape = (self._outputs, groups)
        found = self._take(part, *shape, dtype=dtype)
        return found.view(-1, groups).expand(self._outputs, groups).contiguous()

    def _scales(self, part: str, *shape: int) -> torch.Tensor:
        return _finite(self._name, self._take(part, *shape))

    def _has(self, part: str) -> bool:
        return self._checkpoint.has(f"{self._name}.{part}")

    def _peek(self, part: str) -> torch.Tensor:
        return self._checkpoint.peek(f"{self._name}.{part}")

    def _take(self, part: str, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return self._checkpoint.take(f"{self._name}.{part}", *shape, dtype=dtype)


def with_scales(weight: Quantized, scales: torch.Tensor) -> Quantized:
    """A row's only scale can wait until the row's whole sum is known."""
    if scales.shape[-1] == 1:
        return replace(weight, row_scales=scales.float().contiguous())
    return replace(weight, scales=scales.contiguous())


def fp8(name: str, scheme: Scheme, codes: torch.Tensor, scales: torch.Tensor) -> Quantized:
    """`scales` has a row for each row of blocks. Each row of weights gets its own copy."""
    outputs, inputs = codes.shape[-2:]
    scales = scales.repeat_interleave(scheme.block_rows or 1, -2)[..., :outputs, :]
    in_bytes = _finite(name, codes).view(torch.uint8).contiguous()
    weight = Quantized(kind="fp8", codes=in_bytes, group_size=scheme.group_size or inputs)
    return with_scales(weight, _finite(name, scales))


def mxfp4(name: str, codes: torch.Tensor, exponents: torch.Tensor) -> Quantized:
    if exponents.max() > _LARGEST_EXPONENT:
        raise BatchgenError(f"{name} has an MXFP4 scale that is NaN or too large for float32")
    return Quantized(kind=MXFP4.kind, codes=codes, group_size=32, scales=exponents)


def _finite(name: str, x: torch.Tensor) -> torch.Tensor:
    """The kernel would read FP8's NaN as a number."""
    is_finite = (x.view(torch.uint8) & 127).max() < 127 if x.dtype == FP8 else x.isfinite().all()
    if not is_finite:
        raise BatchgenError(f"{name} has a code or a scale that is not finite")
    return x
