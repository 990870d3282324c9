"""Write tests/data/quantized-layers.safetensors: layers as other libraries pack and expand them.

They do not install beside our other tools, so their output is kept. To make it again:

    pip install --no-deps --no-build-isolation --target DIR autoawq==0.2.9 auto-gptq==0.7.1
    pip install --no-deps --target DIR nvidia-modelopt==0.49.0 omegaconf pulp
    pip install --no-deps --target DIR antlr4-python3-runtime==4.9.3
    pip install --no-deps --no-build-isolation --target DIR gptqmodel==7.7.0 pypcre logbar
    pip install --no-deps --target DIR device-smi threadpoolctl tokenicer defuser accelerate
    pip install --no-deps --target DIR compressed-tensors==0.12.2
    pip install --no-deps --target DIR auto-round==0.16.1 py-cpuinfo
    python tests/helpers/record_quantized_layers.py DIR
"""

import sys
import types
from pathlib import Path

import torch
from safetensors.torch import save_file

SIZE, GROUP = 64, 32


def rounded(weight, owners, bits):
    """A layer whose weights lie on a grid, with its scales and zeros as [outputs, groups]."""
    groups = weight[:, owners.argsort(stable=True)].unflatten(1, (-1, GROUP))
    least, most = groups.aminmax(dim=2)
    scales = ((most - least) / (2**bits - 1)).half().float()
    zeros = (-least / scales).round()
    codes = (weight / scales[:, owners] + zeros[:, owners]).round().clamp(0, 2**bits - 1)
    layer = torch.nn.Linear(SIZE, SIZE, bias=False)
    layer.weight.data = (codes - zeros[:, owners]) * scales[:, owners]
    return layer, scales, zeros


def awq(weight):
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    layer, scales, zeros = rounded(weight, torch.arange(SIZE) // GROUP, 4)
    made = WQLinear_GEMM.from_linear(layer, 4, GROUP, scales=scales.T, zeros=zeros.T)
    expanded = dequantize_gemm(made.qweight, made.qzeros, made.scales.float(), 4, GROUP).T
    return made.state_dict() | {"expanded": expanded}


def gptq(weight, bits, owners):
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    made = QuantLinear(bits, GROUP, SIZE, SIZE, bias=True)
    made.autogptq_cuda_available = False
    made.pack(*rounded(weight, owners, bits), owners.int())
    expanded = made(torch.eye(SIZE)).T
    return made.state_dict() | {"scales": made.scales.half(), "expanded": expanded}


def gptqmodel(weight, version):
    """Some groups have no negative weight, so their zero is 0, from which version 1 takes one."""
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    weight[::3] = weight[::3].abs()
    owners = torch.arange(SIZE) // GROUP
    made = TorchLinear(4, GROUP, False, False, SIZE, SIZE, register_buffers=True)
    layer, scales, zeros = rounded(weight, owners, 4)
    made.pack_original(layer, scales, zeros.clamp(min=0), owners.int())
    made.scales = made.scales.float()
    expanded = super(TorchLinear, made).dequantize_weight().T
    if version == 1:
        convert_gptq_v2_to_v1_format_module(made, made)
    return made.state_dict() | {"scales": made.scales.half(), "expanded": expanded}


def gptqmodel_fp8(weight, **cut):
    from gptqmodel.nn_modules.qlinear.fp8 import TorchFP8Linear

    layer = torch.nn.Linear(SIZE, SIZE, bias=False)
    layer.weight.data = weight
    made = TorchFP8Linear(8, -1, True, False, SIZE, SIZE, register_buffers=True, **cut)
    made.pack_original(layer, None, None)
    return made.state_dict() | {"expanded": made.dequantize_weight(dtype=torch.float32).T}


def auto_round(weight, packing):
    from auto_round.export.export_to_autoround.export import (
        dynamic_import_quant_linear_for_packing,
    )

    made = dynamic_import_quant_linear_for_packing(packing, 4, GROUP, False)(
        4, GROUP, SIZE, SIZE, bias=False
    )
    made.device = "cpu"
    made.pack(*rounded(weight, torch.arange(SIZE) // GROUP, 4), device="cpu")
    stored = made.state_dict()
    made.scales = made.scales.float()
    return stored | {"expanded": made(torch.eye(SIZE)).T}


def compressed_act_order(weight):
    """Later versions of compressed-tensors cannot write this."""
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs

    owners = (torch.randperm(SIZE) // GROUP).int()
    layer, scales, _ = rounded(weight, owners, 4)
    args, packer = QuantizationArgs(num_bits=4, group_size=GROUP), PackedQuantizationCompressor()
    stored = packer.compress_weight(layer.weight.data, scales, args, g_idx=owners)
    stored |= {"weight_scale": scales, "weight_g_idx": owners}
    return stored | {"expanded": packer.decompress_weight(stored, args)}


def modelopt_nvfp4(weight):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    made, scale, overall = NVFP4QTensor.quantize(weight, 16)
    expanded = made.dequantize(
        torch.float32, scale=scale, double_scale=overall, block_sizes={-1: 16}
    )
    stored = {"weight": made._quantized_data, "weight_scale": scale, "weight_scale_2": overall}
    return stored | {"input_scale": torch.ones(()), "expanded": expanded}


def modelopt_fp8(weight, **cut):
    from modelopt.torch.quantization.qtensor import FP8QTensor

    made, scale = FP8QTensor.quantize(weight, **cut)
    expanded = made.dequantize(torch.float32, scale=scale, block_sizes=cut.get("block_sizes"))
    if cut:  # as its exporter shapes them
        scale = scale[:, None, :, None] if "block_sizes" in cut else scale.flatten()
    stored = {"weight": made._quantized_data, "weight_scale": scale, "input_scale": torch.ones(())}
    return stored | {"expanded": expanded}


if __name__ == "__main__":
    sys.path.insert(0, sys.argv[1])
    for package in ("awq", "auto_gptq"):  # Their front modules need an old transformers.
        sys.modules[package] = types.ModuleType(package)
        sys.modules[package].__path__ = [f"{sys.argv[1]}/{package}"]
    torch.manual_seed(0)
    makers = {
        "awq": awq,
        "gptq-4-act-order": lambda weight: gptq(weight, 4, torch.randperm(SIZE) // GROUP),
        "gptq-8": lambda weight: gptq(weight, 8, torch.arange(SIZE) // GROUP),
        "modelopt-nvfp4": modelopt_nvfp4,
        "modelopt-fp8": modelopt_fp8,
        "modelopt-fp8-channel": lambda weight: modelopt_fp8(weight, axis=0),
        "modelopt-fp8-block": lambda w: modelopt_fp8(w, block_sizes={-1: GROUP, -2: GROUP}),
        "gptqmodel-v1": lambda weight: gptqmodel(weight, 1),
        "gptqmodel-v2": lambda weight: gptqmodel(weight, 2),
        "int4-act-order": compressed_act_order,
        "gptqmodel-fp8-row": gptqmodel_fp8,
        "gptqmodel-fp8-tensor": lambda w: gptqmodel_fp8(w, weight_scale_method="tensor"),
        "gptqmodel-fp8-block": lambda w: gptqmodel_fp8(
            w, weight_scale_method="block", weight_block_size=(16, GROUP)
        ),
        "auto-round": lambda weight: auto_round(weight, "auto_round"),
        "auto-round-gptq": lambda weight: auto_round(weight, "auto_round:auto_gptq"),
    }
    tensors = {
        f"{name}.{copy}.{part}": tensor.contiguous().clone()
        for name, make in makers.items()
        for copy in range(2)
        for part, tensor in make(0.1 * torch.randn(SIZE, SIZE)).items()
    }
    save_file(tensors, Path(__file__).parents[1] / "data" / "quantized-layers.safetensors")
