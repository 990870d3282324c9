"""Any number of ranks gives one rank's bytes. `test_rank_processes.py` has the processes' lives."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import harness
import ranks
import tiny
import tiny_pooling
import tiny_vision
from batchgen import LLM, BatchgenError, SamplingParams
from batchgen.bench.workloads import SHAPES
from batchgen.engine.rank_config import devices_for
from batchgen.models import split
from batchgen.models.loader.checkpoint import StoredCheckpoint
from batchgen.protocol.options import Options
from batchgen.scheduling.draft_policy import ModelSize
from harness import engine_of, generate, random_prompts, start
from quantizers import COMPRESSED, RECORDED, quantize

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

slow = pytest.mark.slow
TIGHT = dict(kv_cache_tokens=512, max_num_batched_tokens=48, max_num_seqs=6)
QUICK = {("qwen3.5-moe", 2), ("nemotron-h", 2), ("deepseek-v3", 2)}


def divisible(name, size, checkpoint, folder):
    """A tiny model, with more heads if so many ranks need them."""
    settings = tiny.MODELS[name][2]
    heads = ["n_head", "num_attention_heads", "n_groups"]
    heads += ["num_key_value_heads"] * ("kv_lora_rank" in settings)
    changes = {key: 4 for key in heads if settings.get(key, size) % size}
    return tiny.save(name, folder, **changes) if changes else checkpoint(name)


def outcome(llm, adapters=(None,), lengths=(1, 70, 20, 130), max_tokens=8):
    """Chunks, a shared prefix, samples, drafts and scores, with every float in full."""
    prompts = random_prompts(lengths)
    prompts += [[*prompts[-1][:-1], 5, 6], [7, 8, 9] * 4] if len(prompts) > 1 else []
    usual = dict(max_tokens=max_tokens, ignore_eos=True, logprobs=5)
    styles = [dict(prompt_logprobs=2), dict(temperature=1, n=2), dict(presence_penalty=0.5), {}]
    params = [
        SamplingParams(**usual, **styles[i % len(styles)], lora=adapters[i % len(adapters)])
        for i in range(len(prompts))
    ]
    results = generate(llm, prompts, params)
    assert all(result.error is None and result.outputs[0].logprobs for result in results)
    return repr(results)


def in_threads(folder, size, **options):
    with ranks.in_threads():
        return start(folder, tensor_parallel_size=size, **options)


def assert_same_bytes(folder, sizes=(2, 4), adapters=(None,), **options):
    expected = outcome(start(folder, **TIGHT | options), adapters)
    for size in sizes:
        assert outcome(in_threads(folder, size, **TIGHT | options), adapters) == expected


def save_adapter(model, folder, **settings):
    config = peft.LoraConfig(task_type="CAUSAL_LM", **settings)
    made = peft.get_peft_model(harness.reference_model(model), config)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in made.named_parameters():
        if "lora_" in name:
            parameter.data.normal_(0, 0.1, generator=generator)
    made.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("name", "size"),
    [
        pytest.param(name, size, marks=() if (name, size) in QUICK else slow)
        for name in tiny.MODELS
        for size in (2, 4)
    ],
)
def test_every_family(checkpoint, tmp_path, name, size):
    """Most have 2 key heads, so 4 ranks are more than those."""
    assert_same_bytes(divisible(name, size, checkpoint, tmp_path), [size])


def test_widths_and_a_vocabulary_that_do_not_divide(tmp_path):
    odd = dict(hidden_size=100, intermediate_size=77, vocab_size=331)
    heads = dict(num_attention_heads=6, num_key_value_heads=3)
    assert_same_bytes(tiny.save("qwen2", tmp_path, **odd, **heads), [3])


@slow
@pytest.mark.parametrize(
    "options",
    [dict(dtype="bfloat16"), dict(attention_backend="sdpa"), dict(load_format="dummy")],
    ids=str,
)
@pytest.mark.parametrize("name", ["gpt-oss", "qwen3.5-moe"])
def test_other_settings(checkpoint, name, options):
    assert_same_bytes(checkpoint(name), **options)


@pytest.fixture(scope="module")
def square(tmp_path_factory):
    """A dense layer and a layer of experts. The recorded quantised matrices are 64 by 64."""
    heads = dict(num_attention_heads=4, num_key_value_heads=4, head_dim=16)
    widths = dict(hidden_size=64, intermediate_size=64, moe_intermediate_size=64)
    folder = tmp_path_factory.mktemp("square")
    tiny.model("qwen3-moe", **heads, **widths, num_hidden_layers=2).bfloat16().save_pretrained(
        folder
    )
    tiny.tokenizer().save_pretrained(folder)
    return folder


@slow
@pytest.mark.parametrize("name", [*COMPRESSED, *RECORDED])
def test_every_quantised_format(square, tmp_path, name):
    assert_same_bytes(quantize(square, tmp_path, name)[0])


@slow
@pytest.mark.parametrize("method", ["fp8", "mxfp4"])
def test_quantised_experts_in_one_tensor(square, tmp_path, method):
    config = dict(
        quant_method=method, **dict(weight_block_size=[16, 32]) if method == "fp8" else {}
    )
    source = square if method == "fp8" else tiny.save("gpt-oss", tmp_path / "source")
    folder = tiny.copy(source, tmp_path, quantization_config=config)
    tensors, generator = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    for name in [name for name in tensors if ".experts." in name and "bias" not in name]:
        weight = tensors.pop(name)
        if method == "mxfp4":  # It is stored as [experts, inputs, outputs].
            blocks = len(weight), weight.shape[2], weight.shape[1] // 32
            tensors[name + "_blocks"] = torch.randint(
                256, (*blocks, 16), generator=generator
            ).byte()
            tensors[name + "_scales"] = torch.randint(120, 124, blocks, generator=generator).byte()
    if method == "fp8":
        for part, outputs in (("gate_up", 128), ("down", 64)):
            name = f"model.layers.0.mlp.experts.{part}_proj"
            tensors[name] = torch.randn(5, outputs, 64, generator=generator).to(torch.float8_e4m3fn)
            tensors[name + "_scale_inv"] = torch.rand(5, outputs // 16, 2, generator=generator) / 5
    save_file(tensors, folder / "model.safetensors")
    assert_same_bytes(folder)


def in_mixed_formats(source, folder):
    formats = dict(q_proj="fp8-block", k_proj="int4", gate_proj="mxfp4", up_proj="mxfp4")
    formats |= dict(in_proj_qkv="fp8-tensor", down_proj="int4-zeros", lm_head="nvfp4")
    modules = re.compile(r"(.*)\.weight")
    return quantize(source, folder, lambda name: formats.get(name.split(".")[-1]), None, modules)[0]


@slow
@pytest.mark.parametrize("name", ["qwen3.5", "llama-biased"])
def test_formats_mixed_within_a_fused_layer(checkpoint, tmp_path, name):
    assert_same_bytes(in_mixed_formats(checkpoint(name), tmp_path))


@slow
def test_an_expert_in_another_format_is_refused_by_the_rank_that_has_it(square, tmp_path):
    folder, _ = quantize(
        square, tmp_path, lambda name: "int8" if re.search(r"s\.[34]\.", name) else None
    )
    with pytest.raises(BatchgenError, match=r"rank 1 .*experts\.3 is quantised unlike the rest"):
        start(folder, tensor_parallel_size=2)


@pytest.mark.parametrize(
    "name",
    ["qwen3", *(pytest.param(x, marks=slow) for x in ("qwen3.5", "gemma4", "phi3", "deepseek-v2"))],
)
def test_adapters_mixed_in_a_batch(checkpoint, tmp_path, name):
    folder = divisible(name, 4, checkpoint, tmp_path)
    wide = r".*self_attn.*proj.*" if name in tiny.LATENT else "all-linear"  # but not the experts
    lora = {
        "wide": save_adapter(folder, tmp_path / "wide", target_modules=wide),
        "narrow": save_adapter(folder, tmp_path / "narrow", target_modules=["o_proj"], r=3),
    }
    assert_same_bytes(folder, adapters=("wide", None, "narrow"), lora=lora)


@slow
def test_preemption_drafts_and_grammars(checkpoint):
    def run(llm):
        params = SamplingParams(max_tokens=90, ignore_eos=True, logprobs=1)
        results = generate(llm, random_prompts([50] * 6), params)
        predicted = replace(params, prediction=results[0].outputs[0].token_ids)
        results += generate(llm, [results[0].prompt_token_ids], predicted)
        choice = SamplingParams(temperature=1, structured_outputs={"regex": "[a-d]{9}"}, logprobs=1)
        return repr(results + generate(llm, ["ab", "cd"], choice))

    llm = in_threads(checkpoint(), 2, **TIGHT)
    engine_of(llm).scheduler.horizon = 0  # Admit rashly, or nothing would be pre-empted.
    assert run(llm) == run(start(checkpoint()))
    assert engine_of(llm).stats.preemptions and engine_of(llm).stats.accepted_draft_tokens


@slow
def test_a_draft_model_on_the_leader(checkpoint):
    llm = in_threads(checkpoint(), 2, draft_model=checkpoint(), **TIGHT)
    core = engine_of(llm)  # Drafts pay only if the target is taken for a large model.
    drafts = core.config.draft_model._replace(target_size=ModelSize(layers=1, dense_bytes=10**12))
    core.config = replace(core.config, draft_model=drafts)
    core.reset()
    assert outcome(llm, max_tokens=20) == outcome(start(checkpoint()), max_tokens=20)
    assert engine_of(llm).stats.accepted_draft_tokens > 20


@slow
def test_embeddings_from_a_decoder(checkpoint):
    texts, options = tiny_pooling.texts(5), TIGHT | dict(convert="embed", pooling="mean")
    one, two = start(checkpoint(), **options), in_threads(checkpoint(), 2, **options)
    assert repr(two.embed(texts, use_tqdm=False)) == repr(one.embed(texts, use_tqdm=False))


@slow
@pytest.mark.parametrize("name", tiny_vision.MODELS)
def test_images(tmp_path, name):
    tiny_vision.save(name, tmp_path)
    a, b = tiny_vision.picture(1), tiny_vision.picture(2, 30, 70)
    chats = [tiny_vision.chat(*parts) for parts in [("text",), ("ab", a, "cd", b), (a, "what")]]
    params = SamplingParams(max_tokens=4, ignore_eos=True, logprobs=5)
    one, two = start(tmp_path), in_threads(tmp_path, 2)
    if name in ("gemma3", "gemma4"):
        with pytest.raises(BatchgenError, match="images cannot be used with --tensor-parallel"):
            generate(two, chats, params)
        return
    expected = generate(one, chats, params)
    assert not any(result.error for result in expected)
    assert repr(generate(two, chats, params)) == repr(expected)


@slow
@pytest.mark.parametrize(
    ("name", "sizes"), [("135M", [3, 9]), ("360M", [5]), ("1.7B", [2, 4])], ids=str
)
def test_real_weights(name, sizes):
    """They have 9 query and 3 key heads, 15 and 5, and 32 and 32."""
    lines = (harness.DATA / "gsm8k-sample.jsonl").read_text().splitlines()[:3]
    chats = [[{"role": "user", "content": json.loads(line)["question"]}] for line in lines]
    params = SamplingParams(max_tokens=8, temperature=0.8, logprobs=5, prompt_logprobs=1)

    def run(size):
        llm = start(
            f"HuggingFaceTB/SmolLM2-{name}-Instruct",
            tensor_parallel_size=size,
            kv_cache_tokens=1024,
        )
        return repr(llm.chat(chats, params, use_tqdm=False))

    expected = run(1)
    assert "logprob=-" in expected and [run(size) for size in sizes] == [expected] * len(sizes)


def test_a_rank_reads_and_holds_only_its_share(checkpoint):
    folder, take, read = checkpoint("qwen3-moe"), StoredCheckpoint.take, {}

    def counted(source, *arguments, **keywords):
        tensor = take(source, *arguments, **keywords)
        read[source] = read.get(source, 0) + tensor.nbytes
        return tensor

    with mock.patch.object(StoredCheckpoint, "take", counted):
        one, two = (engine_of(llm).runner for llm in (start(folder), in_threads(folder, 2)))
    whole, *shares = read.values()
    assert len(shares) == 2 and all(share < 0.57 * whole for share in shares)  # 3 experts of 5
    assert two.model.nbytes < 0.6 * one.model.nbytes
    assert two.kv_cache.nbytes * 2 == one.kv_cache.nbytes


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        (
            "qwen3",
            dict(size=3),
            "its 4 query heads and 2 key heads do not divide. It can take 2, 4",
        ),
        ("nemotron-h", dict(size=4), "its 2 groups of Mamba 2 heads do not divide. It can take 2"),
        ("qwen3", dict(size=0), "--tensor-parallel-size must be at least 1"),
        ("qwen3", dict(cpu_offload_gb=1), "--cpu-offload-gb cannot be used: .*--tensor-parallel"),
        (
            "qwen3",
            dict(draft_model="mtp"),
            "--tensor-parallel-size 2 cannot be used: --draft-model mtp",
        ),
    ],
)
def test_refusals(checkpoint, tmp_path, name, options, message):
    """The folder has no weights, so these come before any are read."""
    folder, options = tiny.copy(checkpoint(name), tmp_path), dict(options)
    (folder / "model.safetensors").unlink()
    with pytest.raises(BatchgenError, match=message):
        start(folder, tensor_parallel_size=options.pop("size", 2), **options)


def test_the_host_must_hold_every_ranks_ngram_table(checkpoint, tmp_path):
    """One table takes 13 MB."""
    folder = tiny.copy(checkpoint("qwen4-moe"), tmp_path, ngram_vocab_size_base=100_000)
    host = mock.Mock(room=lambda: 20_000_000)
    with mock.patch("batchgen.models.loader.qwen4_loader.host_memory", host):
        start(folder, load_format="dummy")
        with pytest.raises(BatchgenError, match=r"n-gram table needs .* is free for each copy"):
            in_threads(folder, 2, load_format="dummy")


def test_what_batchgens_decoder_does_not_run_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(dict(model_type="bert")))
    with pytest.raises(BatchgenError, match="cannot be split, since it is an encoder"):
        LLM(tmp_path, device="cpu", tensor_parallel_size=2)
    sizes = dict(hidden_size=32, intermediate_size=32, num_attention_heads=2, num_hidden_layers=1)
    (tmp_path / "config.json").write_text(
        json.dumps(dict(model_type="olmo2", vocab_size=99, **sizes))
    )
    with pytest.raises(BatchgenError, match="since it runs through transformers' code"):
        LLM(tmp_path, device="cpu", tensor_parallel_size=2)


def test_pytorchs_operations_are_refused(checkpoint, no_cpu_kernels):
    with pytest.raises(BatchgenError, match=r"kernels do not run here .*were not compiled"):
        start(checkpoint(), tensor_parallel_size=2)


def test_a_new_kind_of_layer_is_refused_until_it_is_known(checkpoint, monkeypatch):
    monkeypatch.setattr(split, "_KNOWN_FIELDS", set(split._KNOWN_FIELDS) - {"recurrent"})
    with pytest.raises(BatchgenError, match="its recurrent layers cannot be split"):
        start(checkpoint("qwen3.5"), tensor_parallel_size=2)


def test_too_few_gpus_or_unlike_ones_are_refused(monkeypatch):
    names = ["H100", "H100", "H100", "L4"]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(names))
    monkeypatch.setattr(torch.cuda, "get_device_name", names.__getitem__)

    def indices(first, size):
        options = Options(model="m", tensor_parallel_size=size)
        return [device.index for device in devices_for(options, torch.device("cuda", first))]

    assert indices(1, 2) == [1, 2]
    with pytest.raises(BatchgenError, match="it needs GPUs 0 to 7, and PyTorch sees 4"):
        indices(0, 8)
    with pytest.raises(BatchgenError, match="must be alike, and they are H100 and L4"):
        indices(0, 4)
    monkeypatch.setenv("BATCHGEN_RANK_GPUS", "0,0")
    assert indices(0, 2) == [0, 0]
    with pytest.raises(ValueError, match="must give a GPU's number for each of 3 ranks"):
        indices(0, 3)


def with_a_wide_row(source, folder):
    """Float16 pieces cannot hold the last row of each matrix, which the last rank alone has."""
    folder = tiny.copy(source, folder)
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if name.endswith("_proj.weight"):
            tensor[-1, 0] = 1.1e-20
    save_file(tensors, folder / "model.safetensors")
    return folder


def kernel_case(name, checkpoint, tmp_path):
    """A model and its options, for each path that only the Triton kernels have."""
    if name == "wide rows":
        return with_a_wide_row(checkpoint(), tmp_path), {}
    if name == "quantised":
        return in_mixed_formats(checkpoint("llama-biased"), tmp_path), {}
    if name == "quantised experts":
        return quantize(checkpoint("mixtral"), tmp_path, "int4-zeros")[0], {}
    if name == "lora":
        adapter = save_adapter(checkpoint(), tmp_path, target_modules="all-linear")
        return checkpoint(), dict(lora=adapter)
    return divisible(name, 2, checkpoint, tmp_path), {}


KERNEL_CASES = ["qwen3", "wide rows", "quantised", "quantised experts", "lora"]
KERNEL_CASES += ["gpt-oss", "qwen3.5-moe", "nemotron-h", "gemma4-wide", "deepseek-v2", "qwen4-moe"]


@slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU runs these kernels")
@pytest.mark.parametrize("name", KERNEL_CASES)
def test_triton_kernels_in_the_interpreter(checkpoint, tmp_path, name):
    """With padding and replay. It shows nothing of how a GPU's threads order a sum."""
    folder, options = kernel_case(name, checkpoint, tmp_path)
    with ranks.interpreted():
        one, two = (start(folder, "interpreted", tensor_parallel_size=n, **options) for n in (1, 2))
        assert outcome(two, lengths=[3], max_tokens=2) == outcome(one, lengths=[3], max_tokens=2)


REAL_HEADS = {
    "qwen3": dict(hidden_size=2048, intermediate_size=2048, num_attention_heads=16, head_dim=128),
    "qwen3.5-moe": dict(hidden_size=512, num_experts=32, moe_intermediate_size=512)
    | dict(linear_num_value_heads=32, linear_key_head_dim=128, linear_value_head_dim=128),
    "nemotron-h": dict(mamba_num_heads=64, mamba_head_dim=80, n_groups=4),
    "deepseek-v2": dict(num_attention_heads=32, num_key_value_heads=32, kv_lora_rank=512)
    | dict(qk_rope_head_dim=64, qk_nope_head_dim=128, v_head_dim=128),
}


@slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", REAL_HEADS)
def test_a_share_orders_its_sums_as_the_whole_does_on_hopper(checkpoint, tmp_path, name, dtype):
    pytest.importorskip("triton")
    folder = tiny.copy(checkpoint(name), tmp_path, **REAL_HEADS[name])
    command = [sys.executable, harness.ROOT / "tests/helpers/share_launches.py", folder, dtype, "4"]
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-3000:]
    whole, share = json.loads(process.stdout)
    assert share == whole and "sizePerThread" in str(whole) and "part_size" in str(whole)


GPU_TYPES = [dict(dtype="float32"), dict(dtype="bfloat16", deterministic=True)]


@pytest.mark.gpu
@pytest.mark.parametrize("precision", GPU_TYPES, ids=str)
@pytest.mark.parametrize(("name", "size"), [*((name, 2) for name in KERNEL_CASES), ("qwen3", 4)])
def test_ranks_that_share_a_gpu(checkpoint, tmp_path, monkeypatch, name, size, precision):
    folder, options = kernel_case(name, checkpoint, tmp_path)
    expected = outcome(start(folder, "cuda", **options, **precision))
    monkeypatch.setenv("BATCHGEN_RANK_GPUS", ",".join("0" * size))
    assert (
        outcome(start(folder, "cuda", tensor_parallel_size=size, **options, **precision))
        == expected
    )


@pytest.mark.gpu
@pytest.mark.parametrize("precision", GPU_TYPES, ids=str)
def test_two_ranks_at_the_width_of_qwen3_8b(tmp_path, monkeypatch, record_property, precision):
    (tmp_path / "config.json").write_text(
        json.dumps(SHAPES["qwen3-8b"] | dict(num_hidden_layers=4))
    )
    options, lengths = dict(load_format="dummy", **precision), (1, 70, 700, 1500)
    one = start(tmp_path, "cuda", **options)
    monkeypatch.setenv("BATCHGEN_RANK_GPUS", "0,0")
    before = torch.cuda.memory_allocated()
    two = start(tmp_path, "cuda", tensor_parallel_size=2, **options)
    held = torch.cuda.memory_allocated() - before - engine_of(two).runner.kv_cache.nbytes
    record_property("share of the weights", share := held / engine_of(one).runner.model.nbytes)
    assert share < 0.55
    assert outcome(two, lengths=lengths) == outcome(one, lengths=lengths)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("name", ["qwen3", "qwen3.5-moe"])
def test_nccl_with_graphs(checkpoint, monkeypatch, name, size):
    if size > torch.cuda.device_count():
        pytest.skip("needs two GPUs")
    expected = outcome(start(checkpoint(name), "cuda"), max_tokens=60)
    monkeypatch.setenv("BATCHGEN_RANK_GPUS", ",".join(map(str, range(size))))
    llm = start(checkpoint(name), "cuda", tensor_parallel_size=size)
    assert outcome(llm, max_tokens=60) == expected
    assert engine_of(llm).followers.group._backend.name() == "nccl"
    assert engine_of(llm).runner.graphs.recorded
