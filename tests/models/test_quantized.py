"""Quantised checkpoints, against transformers in float64 on what their own libraries expand."""

import json
import logging
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

import harness
import invariance
import tiny
from batchgen import BatchgenError, SamplingParams
from batchgen.bench.workloads import SMOLLM2
from batchgen.models.loader.files import ModelFiles
from batchgen.models.quantization.config import read_quantization
from harness import distance, engine_of, generate_with_logits, random_prompts, start
from quantizers import COMPRESSED, RECORDED, config_of, quantize

SQUARE = dict(hidden_size=64, intermediate_size=64, num_attention_heads=1, num_key_value_heads=1)
FORMATS = [*COMPRESSED, *RECORDED]
DEVICES = ["cpu", harness.ON_GPU]
SLOWLY_INTERPRETED = pytest.param(
    "interpreted", marks=[*harness.INTERPRETED.marks, pytest.mark.slow]
)
DOWN = "model.layers.1.mlp.down_proj"


@pytest.fixture(scope="module")
def square(tmp_path_factory):
    """A dense layer and a layer of experts, with every matrix 64 by 64."""
    changes = SQUARE | dict(moe_intermediate_size=64, num_hidden_layers=2, num_local_experts=3)
    folder = tmp_path_factory.mktemp("square")
    tiny.model("qwen3-moe", **changes).bfloat16().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def worst_error(folders, where, reference=None, **options):
    lengths, outputs = ([2], 1) if where == "interpreted" else ([1, 40], 3)
    params = SamplingParams(max_tokens=outputs, ignore_eos=True)
    llm = start(folders[0], where, **options)
    results, logits = generate_with_logits(llm, random_prompts(lengths), params)
    reference = reference or harness.reference_model(folders[1], torch.float64)
    reference.config._experts_implementation = "eager"
    with harness.OnlyFloat64(reference):
        wanted = [harness.reference_logits(reference, result) for result in results]
    errors = list(map(distance, torch.cat(logits), torch.cat(wanted)))
    return torch.tensor(errors).max().item()  # Python's `max` would pass over a NaN.


def rewritten(folder, change):
    tensors = load_file(folder / "model.safetensors")
    changed = {name: x.clone() for name, x in change(tensors).items()}
    save_file(changed, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("where", [*DEVICES, SLOWLY_INTERPRETED])
@pytest.mark.parametrize("name", FORMATS)
def test_every_format(square, tmp_path, name, where):
    assert worst_error(quantize(square, tmp_path, name), where) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("name", FORMATS)
def test_the_same_bits_in_any_batch(square, tmp_path, name, where):
    assert invariance.broken_factors(quantize(square, tmp_path, name)[0], where) == []


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("kernels", harness.LINEAR_KERNELS)
def test_in_bfloat16(checkpoint, tmp_path, where, kernels):
    folders = quantize(checkpoint(), tmp_path, "int4-zeros")
    assert worst_error(folders, where, dtype="bfloat16", **kernels) < 5e-2


@pytest.mark.parametrize("where", [*DEVICES, SLOWLY_INTERPRETED])
@pytest.mark.parametrize("model", ["qwen3.5", "llama-biased"])
def test_formats_mixed_within_a_fused_layer(checkpoint, tmp_path, model, where):
    formats = dict(q_proj="fp8-block", k_proj="int4", gate_proj="nvfp4", up_proj="nvfp4")
    formats |= dict(in_proj_qkv="fp8-tensor", in_proj_z="fp8-tensor", down_proj="int8")
    formats |= dict(lm_head="nvfp4")
    modules = re.compile(r"(.*)\.weight")
    folders = quantize(
        checkpoint(model), tmp_path, lambda name: formats.get(name.split(".")[-1]), None, modules
    )
    assert worst_error(folders, where) < 1e-5


@pytest.mark.parametrize("model", ["nemotron-h-latent", "qwen3-next", "phi3", "gpt-neox"])
def test_families_whose_rows_are_regrouped(checkpoint, tmp_path, model):
    modules = re.compile(r"(.*(_proj|_qkvz|_ba|query_key_value|shared_expert_gate))\.weight")
    folders = quantize(checkpoint(model), tmp_path, "fp8-channel", None, modules)
    assert worst_error(folders, "cpu") < 1e-5


@pytest.mark.parametrize("home", ["experts", "moe.experts"])
def test_gemmas_experts_one_by_one(checkpoint, tmp_path, home):
    source = shutil.copytree(checkpoint("gemma4-moe"), tmp_path / "source")

    def apart(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            layer, parts = name.removesuffix("_proj").split(".experts.")
            for i, expert in enumerate(tensors.pop(name)):
                for part, x in zip(
                    parts.split("_"), expert.chunk(parts.count("_") + 1), strict=True
                ):
                    tensors[f"{layer}.{home}.{i}.{part}_proj.weight"] = x
        return tensors

    def together(tensors):
        for name, x in load_file(checkpoint("gemma4-moe") / "model.safetensors").items():
            if ".experts." in name:
                layer, parts = name.removesuffix("_proj").split(".experts.")
                own = [f"{i}.{p}_proj.weight" for i in range(len(x)) for p in parts.split("_")]
                tensors[name] = torch.cat(
                    [tensors.pop(f"{layer}.{home}.{k}") for k in own]
                ).view_as(x)
        return tensors

    folder, expanded = quantize(rewritten(source, apart), tmp_path, "fp8-channel")
    assert worst_error((folder, rewritten(expanded, together)), "cpu") < 1e-5


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("name", ["mixtral", "gpt-oss"])
def test_experts_as_quantisers_split_them(checkpoint, tmp_path, name, where):
    """llm-compressor and GPTQModel make modules named gate_proj, up_proj and down_proj."""
    source = tiny.copy(checkpoint(name), tmp_path)
    reference = harness.reference_model(checkpoint(name), torch.float64)
    fused = reference.state_dict()
    views = {}  # of the reference's own tensors
    for key, tensor in fused.items():
        home, _, part = key.partition(".experts.")
        kind = "bias" if part.endswith("_bias") else "weight"
        for i, expert in enumerate(tensor if part else ()):
            rows = expert.t() if name == "gpt-oss" else expert
            if part.startswith("down"):
                views[f"{home}.experts.{i}.down_proj.{kind}"] = rows
            else:
                gate, up = (rows[0::2], rows[1::2]) if name == "gpt-oss" else rows.chunk(2)
                views[f"{home}.experts.{i}.gate_proj.{kind}"] = gate
                views[f"{home}.experts.{i}.up_proj.{kind}"] = up
    others = {key: x for key, x in fused.items() if ".experts." not in key}
    rewritten(source, lambda _: {k: x.float().contiguous() for k, x in (others | views).items()})

    modules = re.compile(r"(.*\.experts\..*)\.weight")
    folders = quantize(source, tmp_path / "out", "int8-channel", None, modules)
    expanded = load_file(folders[1] / "model.safetensors")
    for key, view in views.items():
        view.copy_(expanded[key])
    assert worst_error(folders, where, reference) < 1e-5


def test_auto_round_in_awqs_layout(square, tmp_path):
    config = RECORDED["auto-round"] | dict(packing_format="auto_round:auto_awq")
    assert worst_error(quantize(square, tmp_path, "awq", config), "cpu") < 1e-5


def test_every_key_that_transformers_writes_is_known(tmp_path):
    files = ModelFiles(str(tmp_path))
    calibrated = dict(dataset="c4", tokenizer="a/b", model_seqlen=2048, pad_token_id=0)
    for config in (
        transformers.GPTQConfig(bits=4, block_name_to_quantize="model.layers", **calibrated),
        transformers.AwqConfig(modules_to_not_convert=["gate"]),
        transformers.FineGrainedFP8Config(),
        transformers.Mxfp4Config(),
    ):
        stored = json.loads(config.to_json_string(use_diff=False))
        found = read_quantization(files, dict(model_type="gpt_oss", quantization_config=stored))
        assert found.method == stored["quant_method"]


def test_block_scales_that_are_only_exponents(square, tmp_path):
    config = dict(quant_method="fp8", weight_block_size=[48, 32], scale_fmt="ue8m0")
    folder, expanded = quantize(square, tmp_path, "fp8-block", config)
    tensors = load_file(folder / "model.safetensors")
    scales = tensors.pop(f"{DOWN}.weight_scale").to(torch.float8_e8m0fnu)
    rewritten(folder, lambda _: tensors | {f"{DOWN}.weight_scale_inv": scales})
    weight = tensors[f"{DOWN}.weight"].float() * scales.float().kron(torch.ones(48, 32))[:64]
    rewritten(expanded, lambda tensors: tensors | {f"{DOWN}.weight": weight})
    assert worst_error((folder, expanded), "cpu") < 1e-5


@pytest.mark.parametrize("fused", [False, True])
def test_fp8_as_deepseek_and_qwen_store_it(square, tmp_path, fused):
    config = dict(quant_method="fp8", weight_block_size=[48, 32], activation_scheme="dynamic")
    folders = quantize(square, tmp_path, "fp8-block", config)

    def renamed(tensors):
        found = {k.replace("weight_scale", "weight_scale_inv"): x for k, x in tensors.items()}
        return {k: x.float() if k.endswith("_inv") else x for k, x in found.items()}

    def fuse(tensors):
        """A block of 32 rows never spans a gate and what it gates."""
        home = "model.layers.0.mlp.experts"
        for name, parts in (("gate_up", ["gate", "up"]), ("down", ["down"])):
            for own, end in (("weight", ""), ("weight_scale_inv", "_scale_inv")):
                rows = [tensors.pop(f"{home}.{i}.{p}_proj.{own}") for i in range(3) for p in parts]
                tensors[f"{home}.{name}_proj{end}"] = torch.cat(rows).unflatten(0, (3, -1))
        return tensors

    rewritten(folders[0], renamed)
    if fused:  # The same scales, for blocks of 16 rows.
        finer = lambda x: x.repeat_interleave(3, 0)[:4]  # noqa: E731
        rewritten(
            folders[0], lambda t: fuse({k: finer(x) if "_inv" in k else x for k, x in t.items()})
        )
        config["weight_block_size"] = [16, 32]
        folders = tiny.copy(folders[0], tmp_path, quantization_config=config), folders[1]
    assert worst_error(folders, "cpu") < 1e-5


def test_modelopts_own_file_and_the_start_up_line(square, tmp_path, caplog):
    def choose(name):
        return "modelopt-fp8" if "attn" in name else "modelopt-nvfp4"

    folder, expanded = quantize(square, tmp_path, choose)
    shutil.copy(square / "config.json", folder)
    layers = {"self_attn": dict(quant_algo="FP8"), "mlp": dict(quant_algo="W4A16_NVFP4")}
    settings = dict(
        quant_algo="MIXED_PRECISION", kv_cache_quant_algo="FP8", quantized_layers=layers
    )
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    for_cache = ["k_proj.k_scale", "v_proj.v_bias", "kv_scale"]
    rewritten(
        folder, lambda t: t | {f"model.layers.0.self_attn.{k}": torch.ones(()) for k in for_cache}
    )
    with caplog.at_level(logging.INFO, "batchgen"):
        assert worst_error((folder, expanded), "cpu") < 1e-5
    [line] = [line for line in caplog.messages if "more exactly" in line]
    assert "fp8, nvfp4 (modelopt)" in line
    assert "activations and the cache" in line


@pytest.mark.parametrize("where", [*DEVICES, SLOWLY_INTERPRETED])
def test_lora(checkpoint, tmp_path, where):
    peft = pytest.importorskip("peft")
    folders = quantize(checkpoint(), tmp_path, lambda name: None if "v_" in name else "int4-zeros")
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules="all-linear", r=4, init_lora_weights=False)
    tuned = peft.get_peft_model(harness.reference_model(folders[1]), config)
    tuned.save_pretrained(tmp_path / "adapter")
    reference = tuned.double().merge_and_unload()
    assert worst_error(folders, where, reference, lora=str(tmp_path / "adapter")) < 1e-5


@pytest.mark.parametrize("where", [harness.INTERPRETED, harness.ON_GPU])
@pytest.mark.parametrize("name", ["fp8-channel", "int4-zeros", "mxfp4", "nvfp4", "awq"])
def test_weights_stay_packed_and_so_do_random_ones(square, tmp_path, name, where):
    folder, _ = quantize(square, tmp_path, name)
    on_disk = sum(x.nbytes for x in load_file(folder / "model.safetensors").values())
    for load_format in ("auto", "dummy"):
        model = engine_of(start(folder, where, load_format=load_format)).runner.model
        assert model.nbytes == pytest.approx(on_disk, rel=0.1)


def compressed_config(targets=("Linear",), **changes):
    config = config_of("int4")
    [group] = config["config_groups"].values()
    group |= dict(targets=targets, weights=group["weights"] | changes)
    return config


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (dict(quant_method="bitsandbytes"), "bitsandbytes"),
        (dict(quant_method="mxfp4"), "mxfp4 for the family 'qwen3_moe'"),
        (RECORDED["awq"] | dict(version="gemv"), "gemv"),
        (RECORDED["gptq-8"] | dict(bits=3), "bit width 3"),
        (RECORDED["gptq-8"] | dict(bits="8"), "bit width '8'"),
        (RECORDED["gptq-8"] | dict(bits=8.0), "bit width 8.0"),
        (RECORDED["gptq-8"] | dict(checkpoint_format="marlin"), "marlin"),
        (RECORDED["gptq-8"] | dict(dynamic={"+:.*mlp": dict(bits=2)}), "bit width 2"),
        (RECORDED["gptq-8"] | dict(rotation="hadamard"), "rotation 'hadamard'"),
        (RECORDED["gptq-8"] | dict(pack_dtype="int16"), "pack_dtype 'int16'"),
        (RECORDED["gptq-8"] | dict(dynamic={"-:(mlp": {}}), "malformed"),
        (dict(group_size=64, bits=4), "MLX"),
        (dict(quant_method="fp8", expert_dtype="fp4"), "expert_dtype 'fp4'"),
        (compressed_config(["Embedding"]), "embedding"),
        (compressed_config(["re:.*embed_tokens$"]), "embedding"),
        (dict(quant_method="gptq"), "lacks 'bits'"),
        (dict(quant_method="modelopt", quant_algo="W4A8_AWQ"), "W4A8_AWQ"),
        (dict(quant_method="fp8", fmt="e5m2"), "e5m2"),
        (dict(quant_method="fp8", weight_block_size=128), "malformed"),
        (RECORDED["gptqmodel-fp8-row"] | dict(format="float8_e5m2"), "float8_e5m2"),
        (RECORDED["gptqmodel-fp8-row"] | dict(weight_scale_semantics="log"), "semantics 'log'"),
        (dict(quant_method="fp8", weight_scale_method="row"), "lacks 'weight_scale_semantics'"),
        (
            RECORDED["gptqmodel-fp8-row"]
            | dict(dynamic={"+:.*mlp": dict(weight_scale_semantics="multiplier")}),
            "'weight_scale_semantics' is unknown",
        ),
        (RECORDED["auto-round"] | dict(packing_format="auto_round:mlx"), "auto_round:mlx"),
        (RECORDED["auto-round"] | dict(data_type="mx_fp"), "mx_fp"),
        (RECORDED["auto-round"] | dict(rotation_config={"size": 32}), "'rotation_config' is unk"),
        (RECORDED["auto-round"] | dict(extra_config={"lm_head": dict(bits=2)}), "bit width 2"),
        (RECORDED["gptq-8"] | dict(adapter=dict(name="lora")), "'adapter' is unknown"),
        (RECORDED["awq"] | dict(interleaved=False), "'interleaved' is unknown"),
        (RECORDED["modelopt-fp8"] | dict(quantization=dict(pre_quant_scale=True)), "pre_quant"),
        (compressed_config(sub_block_structure=[1, 8]), "'sub_block_structure' is unknown"),
        (compressed_config(num_bits=6), "bit width 6"),
        (compressed_config(group_size=24), "group size 24"),
        (compressed_config(type="float", num_bits=8), "FP8, the strategy 'group'"),
        (config_of("int4") | dict(sparsity_config=dict(format="sparse-24-bitmask")), "sparse-24"),
        (config_of("int4") | dict(transform_config=dict(config_groups={})), "transform_config"),
    ],
)
def test_another_scheme_is_refused_before_weights_are_needed(square, tmp_path, config, named):
    folder = tiny.copy(square, tmp_path, quantization_config=config)
    (folder / "model.safetensors").unlink()
    with pytest.raises(BatchgenError, match=f"quantization_config.*{named}"):
        start(folder)


def refusal(folder, **options):
    with pytest.raises(BatchgenError) as caught:
        start(folder, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("place", ["compression_config", "hf_quant_config.json"])
def test_transformers_code_refuses_before_weights_are_needed(tmp_path, place):
    config = dict(model_type="olmo2", num_hidden_layers=1)
    if place.endswith(".json"):
        (tmp_path / place).write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    else:
        config[place] = config_of("int4")
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "only batchgen's own families" in refusal(tmp_path)


def test_packed_tensors_with_no_config(square, tmp_path):
    folder, _ = quantize(square, tmp_path, "gptq-8")
    shutil.copy(square / "config.json", folder)
    assert refusal(folder).endswith("is quantised, but config.json has no quantization_config")


def test_a_truncated_file(square, tmp_path):
    path = quantize(square, tmp_path, "awq")[0] / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    assert f"{path}, which may be truncated" in refusal(path.parent)


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("awq", "scales"),
        ("gptq-8", "qzeros"),
        ("modelopt-fp8", "weight_scale"),
        ("modelopt-nvfp4", "weight_scale_2"),
        ("int4", "weight_scale"),
        ("int4-zeros", "weight_zero_point"),
    ],
)
def test_a_missing_scale(square, tmp_path, name, part):
    folder, _ = quantize(square, tmp_path, name)
    rewritten(folder, lambda tensors: {k: x for k, x in tensors.items() if k != f"{DOWN}.{part}"})
    assert refusal(folder).endswith(f"lacks the tensor layers.1.mlp.down_proj.{part}")


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_a_group_size_that_does_not_divide_a_layer(square, tmp_path, load_format):
    folder, _ = quantize(square, tmp_path, "awq", RECORDED["awq"] | dict(group_size=96))
    assert refusal(folder, load_format=load_format) == (
        "the group size 96 does not divide the 64 inputs of layers.0.self_attn.q_proj"
    )


@pytest.mark.parametrize(
    ("name", "part", "value", "message"),
    [
        ("awq", "scales", torch.inf, "not finite"),
        ("modelopt-fp8", "weight", torch.nan, "not finite"),
        ("gptq-4-act-order", "g_idx", 0, "does not give each group 32 inputs"),
    ],
)
def test_a_damaged_tensor(square, tmp_path, name, part, value, message):
    folder, key = quantize(square, tmp_path, name)[0], f"{DOWN}.{part}"
    rewritten(folder, lambda tensors: tensors | {key: torch.full_like(tensors[key], value)})
    assert message in refusal(folder)


def test_experts_of_different_formats(square, tmp_path):
    folder, _ = quantize(square, tmp_path, lambda name: None if "experts.1" in name else "awq")
    assert "experts.1 is quantised unlike the rest" in refusal(folder)


@pytest.mark.slow
@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("name", ["fp8-channel", "int4"])
def test_real_weights(tmp_path, name, where):
    source = Path(snapshot_download(SMOLLM2, allow_patterns=["*.json", "model.safetensors"]))
    folder, expanded = quantize(source, tmp_path, name)
    prompts = ["The capital of France is", "def fibonacci(n):", "Once upon a time"]
    params = SamplingParams(max_tokens=24, temperature=0, ignore_eos=True)
    results = harness.generate(start(folder, where), prompts, params)
    reference = harness.reference_model(expanded)
    for result in results:
        greedy = harness.reference_logits(reference, result).argmax(1).tolist()
        assert result.outputs[0].token_ids == greedy
