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

from batchgen.models.loader.checkpoint import StoredCheckpoint
from batchgen.models.quantization.config import MXFP4, NVFP4, Quantization, Scheme
from batchgen.ops.quantized import BITS, Quantized, packed, unpacked
from batchgen.protocol.errors import BatchgenError

FP8 = torch.float8_e4m3fn
# Tensors that only quantise activations or the KV cache, or that repeat the config.
IGNORED_TENSORS = (
    *(f".{of}_{what}" for of in ("input", "output", *"qkv") for what in ("scale", "zero_point")),
    ".input_global_scale",
    ".activation_scale",
    "_proj_activation_scale",
    ".kv_scale",
    ".k_proj.k_bias",
    ".v_proj.v_bias",
    ".prob_scale",
    ".weight_shape",
)
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of its eight outputs lies
_ONES = {4: 0x11111111, 8: 0x01010101}  # by bits: the word in which every code is 1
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
            return self._awq() if self._quantization.awq_layout else self._gptq()
        part = "weight_packed" if self._has("weight_packed") else "weight"
        dtype = self._peek(part).dtype
        if dtype in (torch.int32, torch.int8):
            return self._compressed_integers(part, dtype)
        return self._fp4(part) if dtype == torch.uint8 else self._fp8()

    def _awq(self) -> Quantized:
        scheme, groups = self._scheme("int4", self._size("scales", 0))

        def by_output(part: str, columns: int) -> torch.Tensor:
            shuffled = _codes_in(self._words(part, columns, self._outputs, 4), 4)
            return shuffled.view(columns, -1, 8)[:, :, _AWQ_PLACES].flatten(1).T[: self._outputs]

        codes, zeros = by_output("qweight", self._inputs), by_output("qzeros", groups)
        return self._integers(scheme, codes, self._take("scales", groups, self._outputs).T, zeros)

    def _gptq(self) -> Quantized:
        outputs, inputs = self._outputs, self._inputs
        bits = 8 if self._size("qweight", 0) == inputs // 4 else 4
        scheme, groups = self._scheme(f"int{bits}", self._size("scales", 0))
        codes = _codes_in(self._words("qweight", outputs, inputs, bits, transposed=True), bits)
        words = self._words("qzeros", groups, outputs, bits)
        if self._quantization.zeros_less_one:  # Add per word, to undo borrows between codes.
            words = words + _ONES[bits]
        scales, zeros = self._take("scales", groups, outputs).T, _codes_in(words, bits).T
        return self._integers(scheme, codes, scales, zeros[:outputs], self._order("g_idx", scheme))

    def _compressed_integers(self, part: str, dtype: torch.dtype) -> Quantized:
        outputs, inputs, in_words = self._outputs, self._inputs, dtype == torch.int32
        if in_words:
            bits = 8 if self._size(part, 1) == -(-inputs // 4) else 4
        else:  # Narrow codes may each have a byte.
            bits = 8 if any(s.kind == "int8" for s in self._quantization.schemes) else 4
        scheme, groups = self._scheme(f"int{bits}", self._size("weight_scale", 1))

        def unsigned(signed: torch.Tensor) -> torch.Tensor:
            return signed.view(torch.uint8).add(2 ** (bits - 1))

        if in_words:
            codes = _codes_in(self._words(part, outputs, inputs, bits), bits)[:, :inputs]
        else:
            codes = unsigned(self._take(part, outputs, inputs, dtype=dtype))
        zeros, point = None, "weight_zero_point"
        if self._has(point) or not scheme.symmetric:
            if self._peek(point).dtype == torch.int32:
                words = self._words(point, groups, outputs, bits, transposed=True)
                zeros = _codes_in(words, bits).T[:outputs]
            else:
                zeros = unsigned(self._by_group(point, groups, torch.int8))
        scales = self._by_group("weight_scale", groups)
        return self._integers(scheme, codes, scales, zeros, self._order("weight_g_idx", scheme))

    def _order(self, part: str, scheme: Scheme) -> torch.Tensor | None:
        """Act-order scatters a group's columns. Sorting them makes each group one run again."""
        if not self._has(part):
            return None
        size = scheme.group_size or self._inputs
        owners = self._take(part, self._inputs, dtype=torch.int32)
        in_runs = torch.arange(self._inputs, dtype=torch.int32, device=owners.device) // size
        if torch.equal(owners, in_runs):
            return None
        order = owners.argsort(stable=True).int()
        if not torch.equal(owners[order], in_runs):
            raise BatchgenError(f"{self._name}.{part} does not give each group {size} inputs")
        return order

    def _integers(
        self,
        scheme: Scheme,
        codes: torch.Tensor,
        scales: torch.Tensor,
        zeros: torch.Tensor | None,
        order: torch.Tensor | None = None,
    ) -> Quantized:
        """`codes` has a byte for each code, in the order of the layer's inputs."""
        weight = Quantized(
            kind=scheme.kind,
            codes=packed(codes if order is None else codes[:, order], BITS[scheme.kind]),
            group_size=scheme.group_size or self._inputs,
            zeros=None if zeros is None else zeros.contiguous(),
            order=order,
        )
        return with_scales(weight, _finite(self._name, scales))

    def _fp8(self) -> Quantized:
        """`weight_scale_inv` multiplies the codes, unless the config says that it is inverse."""
        usual = "weight_scale_inv" if self._quantization.method == "fp8" else "weight_scale"
        part = next(filter(self._has, ("weight_scale", "weight_scale_inv")), usual)
        is_padded = self._peek(part).dim() == 4  # ModelOpt's blocks are [rows, 1, groups, 1].
        scheme, groups = self._scheme("fp8", self._size(part, 2 if is_padded else 1))
        codes = self._take("weight", self._outputs, self._inputs, dtype=FP8)
        if scheme.block_rows:
            rows = -(-self._outputs // scheme.block_rows)
            shape = (rows, 1, groups, 1) if is_padded else (rows, groups)
            scales = take_block_scales(self._checkpoint, f"{self._name}.{part}", *shape)
            scales = scales.view(rows, groups)
        else:
            scales = self._by_group(part, 1)
        self._checkpoint.drop_if_zero(f"{self._name}.weight_zero_point")
        return fp8(self._name, scheme, codes, scales, self._quantization.inverse_scales)

    def _fp4(self, part: str) -> Quantized:
        is_mx = self._peek("weight_scale").dtype == torch.uint8
        scheme, groups = self._scheme("mxfp4" if is_mx else "nvfp4")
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

    def _scheme(self, kind: str, stored_groups: int = 1) -> tuple[Scheme, int]:
        """The config's scheme that fits what is stored, and how many groups a row has."""
        schemes = [scheme for scheme in self._quantization.schemes if scheme.kind == kind]
        if not schemes:
            raise BatchgenError(
                f"{self._name} is stored as {kind}, which its quantization_config does not name"
            )

        def misfit(scheme: Scheme) -> tuple[bool, bool]:
            groups = -(-self._inputs // (scheme.group_size or self._inputs))
            return groups != stored_groups, not scheme.symmetric

        scheme = min(schemes, key=misfit)
        return scheme, group_count(self._name, scheme, self._inputs)

    def _words(
        self, part: str, rows: int, columns: int, bits: int, transposed: bool = False
    ) -> torch.Tensor:
        """int32 [rows, words], with `columns` codes along each row."""
        shape = (rows, -(-columns * bits // 32))
        words = self._take(part, *(shape[::-1] if transposed else shape), dtype=torch.int32)
        return words.T if transposed else words

    def _by_group(self, part: str, groups: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        """[outputs, groups]. With one group, a single number may stand for all the rows."""
        shape: tuple[int, ...] = self._peek(part).shape
        if groups > 1 or shape not in ((), (1,), (1, 1), (self._outputs,)):
            shape = (self._outputs, groups)
        found = self._take(part, *shape, dtype=dtype)
        return found.view(-1, groups).expand(self._outputs, groups).contiguous()

    def _size(self, part: str, dimension: int) -> int:
        """As it is stored, or 1 if it lacks that dimension."""
        shape = self._peek(part).shape
        return shape[dimension] if dimension < len(shape) else 1

    def _has(self, part: str) -> bool:
        return self._checkpoint.has(f"{self._name}.{part}")

    def _peek(self, part: str) -> torch.Tensor:
        return self._checkpoint.peek(f"{self._name}.{part}")

    def _take(self, part: str, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return self._checkpoint.take(f"{self._name}.{part}", *shape, dtype=dtype)


def _codes_in(words: torch.Tensor, bits: int) -> torch.Tensor:
    """uint8 [rows, codes], from int32 [rows, words]."""
    return unpacked(words.flatten().view(torch.uint8).view(len(words), -1), bits)


def take_block_scales(checkpoint: StoredCheckpoint, name: str, *shape: int) -> torch.Tensor:
    """Floats. With `scale_fmt: ue8m0`, transformers stores only their exponents."""
    if checkpoint.peek(name).dtype == torch.float8_e8m0fnu:
        return checkpoint.take(name, *shape, dtype=torch.float8_e8m0fnu).float()
    return checkpoint.take(name, *shape)


def with_scales(weight: Quantized, scales: torch.Tensor) -> Quantized:
    """Attach scales. If a row has only one, it is applied once to the row's whole sum."""
    if scales.shape[-1] == 1:
        return replace(weight, row_scales=scales.float().contiguous())
    return replace(weight, scales=scales.contiguous())


def fp8(
    name: str, scheme: Scheme, codes: torch.Tensor, scales: torch.Tensor, inverse: bool
) -> Quantized:
    """`scales` has a row for each row of blocks. Each row of weights gets its own copy."""
    if inverse:
        scales = 1 / _finite(name, scales).float()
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
    """Return `x`, or raise if it holds NaN or infinity. The kernel would miss an FP8 NaN."""
    is_finite = (x.view(torch.uint8) & 127).max() < 127 if x.dtype == FP8 else x.isfinite().all()
    if not is_finite:
        raise BatchgenError(f"{name} has a weight or a scale that is not finite")
    return x
