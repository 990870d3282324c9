"""Quantised checkpoints by the formats' own libraries, each beside its expanded form."""

import functools
import json
import re
import shutil
import zlib

import pytest
import torch
from safetensors.torch import load_file, save_file

from harness import DATA

_LINEAR = re.compile(r"(.*(_proj|_proj_qkv|_proj_z|\.w\d))\.weight")
_INT = dict(type="int", strategy="group", group_size=32)
_FP8 = dict(type="float", num_bits=8)
_FP4 = dict(type="float", num_bits=4)
# name: (compressed-tensors' format, its arguments)
COMPRESSED = {
    "fp8-tensor": ("float-quantized", _FP8 | dict(strategy="tensor")),
    "fp8-channel": ("float-quantized", _FP8 | dict(strategy="channel")),
    "fp8-block": ("float-quantized", _FP8 | dict(strategy="block", block_structure=[48, 32])),
    "int4": ("pack-quantized", _INT | dict(num_bits=4)),
    "int4-zeros": ("pack-quantized", _INT | dict(num_bits=4, symmetric=False)),
    "int8": ("pack-quantized", _INT | dict(num_bits=8)),
    "int8-channel": ("int-quantized", dict(type="int", num_bits=8, strategy="channel")),
    "mxfp4": (
        "mxfp4-pack-quantized",
        _FP4 | dict(strategy="group", group_size=32, scale_dtype="torch.uint8"),
    ),
    "nvfp4": ("nvfp4-pack-quantized", _FP4 | dict(strategy="tensor_group", group_size=16)),
}
_GPTQ = dict(quant_method="gptq", group_size=32, sym=False)
_GPTQMODEL_FP8 = dict(
    quant_method="fp8",
    method="fp8",
    bits=8,
    group_size=-1,
    desc_act=False,
    lm_head=False,
    format="float8_e4m3fn",
    checkpoint_format="float8_e4m3fn",
    pack_dtype="int32",
    meta=dict(quantizer=["gptqmodel:7.7.0"]),
    weight_scale_semantics="inverse",
)
_AUTO_ROUND = dict(
    quant_method="auto-round",
    autoround_version="0.16.1",
    bits=4,
    group_size=32,
    sym=False,
    data_type="int",
    iters=0,
    extra_config={"model.layers.0.mlp.gate": dict(bits=16, data_type="fp")},
)
# These are 64 by 64: see record_quantized_layers.py.
RECORDED = {
    "awq": dict(quant_method="awq", bits=4, group_size=32, zero_point=True, version="gemm"),
    "gptq-4-act-order": _GPTQ | dict(bits=4, desc_act=True),
    "gptq-8": _GPTQ | dict(bits=8),
    "modelopt-nvfp4": dict(quant_method="modelopt", quant_algo="NVFP4"),
    "modelopt-fp8": dict(quant_method="modelopt", quant_algo="FP8"),
    "modelopt-fp8-channel": dict(quant_method="modelopt", quant_algo="FP8_PER_CHANNEL_PER_TOKEN"),
    "modelopt-fp8-block": dict(quant_method="modelopt", quant_algo="fp8_pb_wo", group_size=32),
    "gptqmodel-v1": _GPTQ | dict(bits=4, checkpoint_format="gptq", pack_dtype="int32"),
    "gptqmodel-v2": _GPTQ | dict(bits=4, checkpoint_format="gptq_v2"),
    "gptqmodel-fp8-row": _GPTQMODEL_FP8 | dict(weight_scale_method="row"),
    "gptqmodel-fp8-tensor": _GPTQMODEL_FP8 | dict(weight_scale_method="tensor"),
    "gptqmodel-fp8-block": _GPTQMODEL_FP8
    | dict(weight_scale_method="block", weight_block_size=[16, 32]),
    "auto-round": _AUTO_ROUND | dict(packing_format="auto_round"),
    "auto-round-gptq": _AUTO_ROUND | dict(packing_format="auto_round:auto_gptq"),
    "int4-act-order": dict(
        quant_method="compressed-tensors",
        format="pack-quantized",
        config_groups={
            "0": dict(targets=["Linear"], weights=_INT | dict(num_bits=4, actorder="group"))
        },
    ),
}


def compressed(name, module, weight):
    """The tensors that compressed-tensors stores, and the float32 weight that it makes of them."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, utils
    from compressed_tensors.quantization.lifecycle.forward import dequantize

    form, settings = COMPRESSED[name]
    args, state = QuantizationArgs(**settings), {"weight": weight}
    rows, columns = {
        "tensor": weight.shape,
        "channel": (1, weight.shape[1]),
        "block": args.block_structure,
    }.get(settings["strategy"], (1, args.group_size))
    pool = functools.partial(torch.max_pool2d, kernel_size=(rows, columns), ceil_mode=True)
    least, most = -pool(-weight[None])[0], pool(weight[None])[0]
    if settings["strategy"] == "tensor":
        least, most = least[0], most[0]
    overall = None
    if name == "nvfp4":
        overall = state["weight_global_scale"] = utils.generate_gparam(least.min(), most.max())
    scales, zeros = utils.calculate_qparams(least, most, args, global_scale=overall)
    state |= {"weight_scale": scales, "weight_zero_point": zeros}

    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    compressor = BaseCompressor.get_value_from_registry(form)
    stored = compressor.compress(state, scheme)
    if form.startswith(("mx", "nv")):  # Its compressor would round these products to bfloat16.
        from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8

        numbers = unpack_fp4_from_uint8(stored["weight_packed"], *weight.shape, torch.float32)
        scales = compressor.decompress(stored, scheme)["weight_scale"].data.float()
        return stored, dequantize(numbers, scales, args=args, global_scale=overall)
    wide = stored | {"weight_scale": stored["weight_scale"].float()}
    return stored, compressor.decompress(wide, scheme)["weight"]


def recorded(name, module, weight):
    """One of two layers. An expert's gate and what it gates share one, as they share an input."""
    key = re.sub(r"(experts\.\d+)\.(gate|up)_proj", r"\1", module) if "order" in name else module
    prefix = f"{name}.{zlib.crc32(key.encode()) // 16 % 2}."
    tensors = load_file(DATA / "quantized-layers.safetensors")
    own = {k.removeprefix(prefix): x.clone() for k, x in tensors.items() if k.startswith(prefix)}
    return own, own.pop("expanded")


def config_of(*names):
    if names[0] in RECORDED:
        return RECORDED[names[0]]
    groups = {
        name: dict(targets=["Linear"], format=COMPRESSED[name][0], weights=COMPRESSED[name][1])
        for name in names
    }
    return dict(quant_method="compressed-tensors", config_groups=groups, ignore=["lm_head"])


def quantize(source, folder, choose, config=None, modules=_LINEAR):
    """Two folders: quantised and expanded. `choose` is a format, or gives each module's or None."""
    tensors = load_file(source / "model.safetensors")
    stored, expanded, used = dict(tensors), dict(tensors), {}
    for match in filter(None, map(modules.fullmatch, tensors)):
        if name := choose(match[1]) if callable(choose) else choose:
            make = used[name] = recorded if name in RECORDED else compressed
            own, expanded[match[0]] = make(name, match[1], stored.pop(match[0]))
            stored |= {f"{match[1]}.{part}": x.contiguous() for part, x in own.items()}

    def save(name, tensors, **changes):
        path = shutil.copytree(
            source, folder / name, ignore=shutil.ignore_patterns("*.safetensors")
        )
        save_file(tensors, path / "model.safetensors")
        settings = json.loads((source / "config.json").read_text())
        (path / "config.json").write_text(json.dumps(settings | changes))
        return path

    quantized = save("quantized", stored, quantization_config=config or config_of(*used))
    return quantized, save("expanded", {k: x.float().contiguous() for k, x in expanded.items()})
