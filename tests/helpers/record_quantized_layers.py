"""Write tests/data/quantized-layers.safetensors: layers as other libraries pack and expand them.

They do not install beside our other tools, so their output is kept. To make it again:

    pip install --no-deps --no-build-isolation --target DIR autoawq==0.2.9 auto-gptq==0.7.1
    pip install --no-deps --target DIR nvidia-modelopt==0.49.0 omegaconf pulp
    pip install --no-deps --target DIR antlr4-python3-runtime==4.9.3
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


def modelopt_nvfp4(weight):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    made, scale, overall = NVFP4QTensor.quantize(weight, 16)
    expanded = made.dequantize(
        torch.float32, scale=scale, double_scale=overall, block_sizes={-1: 16}
    )
    stored = {"weight": made._quantized_data, "weight_scale": scale, "weight_scale_2": overall}
    return stored | {"input_scale": torch.ones(()), "expanded": expanded}


def modelopt_fp8(weight):
    from modelopt.torch.quantization.qtensor import FP8QTensor

    made, scale = FP8QTensor.quantize(weight)
    stored = {"weight": made._quantized_data, "weight_scale": scale, "input_scale": torch.ones(())}
    return stored | {"expanded": made.dequantize(torch.float32, scale=scale)}


if __name__ == "__main__":
    sys.path.append(sys.argv[1])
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
    }
    tensors = {
        f"{name}.{copy}.{part}": tensor.contiguous().clone()
        for name, make in makers.items()
        for copy in range(2)
        for part, tensor in make(0.1 * torch.randn(SIZE, SIZE)).items()
    }
    save_file(tensors, Path(__file__).parents[1] / "data" / "quantized-layers.safetensors")
