"""Architectures that run through transformers' own code, and those that are refused."""

import ast
import contextlib
import functools
import itertools
import json
import logging
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import harness
import tiny
from batchgen import SamplingParams
from batchgen.models import transformers_private
from batchgen.models.decoder import Decoder
from batchgen.models.loader.files import ModelFiles
from batchgen.models.registry import FAMILIES, read_model_config
from batchgen.protocol.errors import BatchgenError
from harness import distance, generate, generate_with_logits, random_prompts, start, tokens_of

COMMON = dict(
    vocab_size=tiny.VOCABULARY,
    bos_token_id=tiny.BOS,
    eos_token_id=tiny.EOS,
    pad_token_id=None,
    hidden_size=128,
    intermediate_size=96,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=512,
)
MIXED = dict(sliding_window=24, layer_types=["sliding_attention", "full_attention"])
EXPERTS = dict(num_experts=4, num_experts_per_tok=2)
LATENT = dict(num_key_value_heads=4, kv_lora_rank=16, q_lora_rank=16, qk_rope_head_dim=16)
ARCHITECTURES = {
    "olmo2": {},
    "olmo3": MIXED,
    "granite_swa": MIXED | dict(attention_multiplier=0.3, logits_scaling=4.0),  # sinks
    "cohere": dict(use_qk_norm=True),
    "cohere2": MIXED,
    "starcoder2": dict(sliding_window=24),
    "phi": {},
    "stablelm": {},
    "gemma": dict(head_dim=32),
    "vaultgemma": MIXED
    | dict(head_dim=32, attn_logit_softcapping=0.5, final_logit_softcapping=2.0),
    "glm4": dict(head_dim=32),
    "smollm3": dict(no_rope_layers=[1, 0]),
    "gpt_bigcode": dict(num_key_value_heads=1, pad_token_id=5),
    "diffllama": {},
    "qwen2_moe": EXPERTS | dict(moe_intermediate_size=32, shared_expert_intermediate_size=32),
    "olmoe": EXPERTS | dict(output_router_logits=True),
    "minicpm3": LATENT | dict(qk_nope_head_dim=48, v_head_dim=32),
}
SAMPLED = len(tiny.tokenizer())


def config_of(family, **changes):
    settings = COMMON | ARCHITECTURES.get(family, {}) | changes
    return transformers.AutoConfig.for_model(family, **settings)


def save(family, folder, **changes):
    model = transformers.AutoModelForCausalLM.from_config(config_of(family, **changes))
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        is_scale = "norm" in name or "ln_" in name
        parameter.data.normal_(float(is_scale and "bias" not in name), 0.1, generator=generator)
    model.to(torch.bfloat16).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda family: save(family, tmp_path_factory.mktemp(family)))


def compare(folder, where, lengths=(1, 63, 150), outputs=5, step=50, **options):
    """Each output's relative error, and how far its token is below transformers' best."""
    llm = start(folder, where, max_num_batched_tokens=step, **options)
    params = SamplingParams(max_tokens=outputs, ignore_eos=True)
    prompts = random_prompts(lengths)
    results, logits = generate_with_logits(llm, prompts, params)
    runner = harness.engine_of(llm).runner
    with mock.patch.object(runner, "launch", wraps=runner.launch) as launch:
        again, more = generate_with_logits(llm, [[*prompts[-1][:-1], 5, 6]], params)
    first, page = launch.call_args_list[0].args[0].starts[0], runner.page_size
    assert first >= (lengths[-1] - 1) // page * page  # The prefix was cached.

    reference = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    expected = torch.cat([harness.reference_logits(reference, r) for r in results + again])
    errors = [distance(x, y) for x, y in zip(torch.cat(logits + more), expected, strict=True)]
    tokens = torch.tensor([t for r in results + again for t in r.outputs[0].token_ids])
    behind = expected[:, :SAMPLED].amax(1) - expected[range(len(tokens)), tokens]
    return torch.tensor(errors), behind / expected.std(1)


def assert_matches(folder, where, **options):
    errors, behind = compare(folder, where, **options)
    assert errors.max() < 1e-5
    assert behind.max() == 0


def assert_near(folder, where, **options):
    """In 16 bits a few tokens may go to other experts, and near ties may fall either way."""
    errors, behind = compare(folder, where, dtype="bfloat16", **options)
    assert errors.quantile(0.75) < 5e-2
    assert behind.quantile(0.75) < 0.1


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_on_a_cpu(saved, family):
    assert_matches(saved(family), "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("family", ARCHITECTURES)
def test_in_bfloat16_on_a_cpu(saved, family):
    assert_near(saved(family), "cpu")


@pytest.mark.parametrize("where", [harness.INTERPRETED])
def test_the_gpu_path(saved, where):
    assert_matches(saved("gpt_bigcode"), where, lengths=[3], outputs=2)


@pytest.mark.slow
@pytest.mark.parametrize("where", [harness.INTERPRETED])
@pytest.mark.parametrize("family", ["granite_swa", "vaultgemma", "minicpm3"])
def test_the_gpu_path_with_variants(saved, family, where):
    assert_matches(saved(family), where, lengths=[2, 27], outputs=2, step=20)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ARCHITECTURES)
def test_on_a_gpu(saved, family):
    sizes = dict(lengths=[1, 63, 400], step=150)
    assert_matches(saved(family), "cuda", **sizes)
    assert_near(saved(family), "cuda", **sizes)


@pytest.mark.slow
@pytest.mark.parametrize("own_decoder", [True, False])
def test_a_real_model(monkeypatch, own_decoder):
    if not own_decoder:
        monkeypatch.delitem(FAMILIES, "granitemoehybrid")
    name, prompts = "ibm-granite/granite-4.0-350m", ["def fibonacci(n):", "Paris is in " * 30]
    llm = start(name, max_num_batched_tokens=48)
    assert isinstance(harness.engine_of(llm).runner.model, Decoder) == own_decoder
    results, logits = generate_with_logits(llm, prompts, SamplingParams(max_tokens=8))
    del llm
    reference = harness.reference_model(name)
    for result, found in zip(results, logits, strict=True):
        expected = harness.reference_logits(reference, result)
        assert distance(found, expected) < 1e-4
        assert result.outputs[0].token_ids == expected.argmax(1).tolist()


def rope(kind, **settings):
    return dict(rope_parameters=dict(rope_type=kind, rope_theta=1e4, factor=4.0) | settings)


LONGROPE = rope(
    "longrope",
    original_max_position_embeddings=160,
    short_factor=[1.5] * 16,
    long_factor=[4.0] * 16,
)


@pytest.mark.parametrize(
    ("settings", "context"),
    [
        (rope("dynamic"), 512),
        (LONGROPE, 160),
        (rope("yarn", original_max_position_embeddings=512), 2048),
    ],
    ids=["dynamic", "longrope", "yarn"],
)
def test_rotary_scaling_ends_the_context_before_it_depends_on_the_batch(
    tmp_path, settings, context
):
    folder = save("olmo2", tmp_path, **settings)
    assert read_model_config(ModelFiles(str(folder))).context == context
    assert_matches(folder, "cpu", lengths=[3, min(context, 600) - 6], step=200)


def test_a_longer_context_than_longrope_allows_is_refused(tmp_path):
    config_of("olmo2", **LONGROPE).save_pretrained(tmp_path)
    with pytest.raises(BatchgenError, match="past 160 tokens its longrope"):
        start(tmp_path, max_model_len=161)


@pytest.mark.parametrize(
    ("family", "features"),
    [("olmo2", []), ("granite_swa", ["sinks", "window"]), ("vaultgemma", ["soft_cap", "window"])],
)
def test_the_backend_is_chosen_knowing_the_features(tmp_path, family, features):
    config_of(family).save_pretrained(tmp_path)
    assert sorted(read_model_config(ModelFiles(str(tmp_path))).features) == features


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (dict(model_type="t5"), "encoder-decoder"),
        (dict(model_type="bart", is_encoder_decoder=False), "encoder-decoder"),
        (dict(model_type="roberta", is_decoder=True), "it is an encoder"),
        (dict(model_type="vit"), "no causal language model"),
        (dict(model_type="mamba"), "state-space"),
        (dict(model_type="minimax"), "linear-attention"),
        (dict(model_type="rwkv"), "recurrent"),
        (dict(model_type="lfm2", full_attn_idxs=[0]), "conv layers"),
        (dict(model_type="llama4_text"), "chunked_attention"),
        (dict(model_type="fuyu"), "multimodal"),
        (dict(model_type="bloom"), "attention interface"),
        (dict(model_type="falcon", alibi=True), "ALiBi"),
        (dict(model_type="doge") | COMMON, "changes of its own to the attention mask"),
        (dict(model_type="olmo2", is_causal=False) | COMMON, "neither causal nor"),
        (dict(model_type="jetmoe", num_hidden_layers=1), "cannot be traced"),
        (dict(model_type="olmo2", quantization_config=dict(quant_method="awq")), "it is quantised"),
        (dict(model_type="homemade", auto_map={"AutoConfig": "own.Config"}), "remote model code"),
        (dict(model_type="homemade"), "does not know"),
        (dict(model_type="olmo2", hidden_size="wide"), "hidden_size"),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else "",
)
def test_refusals_need_only_the_config(tmp_path, config, reason):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(BatchgenError, match=rf"\(model_type {config['model_type']}\): .*{reason}"):
        start(tmp_path, trust_remote_code=True)


def olmo2_code():
    return transformers.models.olmo2.modeling_olmo2


def test_an_unknown_argument_to_attention_is_refused(saved, monkeypatch):
    forward = olmo2_code().Olmo2Attention.forward
    changed = functools.partialmethod(forward, position_bias=torch.zeros(1))
    monkeypatch.setattr(olmo2_code().Olmo2Attention, "forward", changed)
    with pytest.raises(BatchgenError, match="its attention takes position_bias"):
        read_model_config(ModelFiles(str(saved("olmo2"))))


def mixes_tokens(forward):
    return lambda self, x: forward(self, x + x.cumsum(1))


def counts_positions_itself(forward):
    return lambda self, x, *_, **__: forward(self, x, torch.ones_like(x[..., 0]).cumsum(1))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("module", "fault"),
    [("Olmo2MLP", mixes_tokens), ("Olmo2RotaryEmbedding", counts_positions_itself)],
)
def test_the_check_at_load_finds_what_a_trace_cannot(saved, monkeypatch, module, fault, dtype):
    folder, faulty = saved("olmo2"), getattr(olmo2_code(), module)
    monkeypatch.setattr(faulty, "forward", fault(faulty.forward))
    with pytest.raises(BatchgenError, match="away from those of transformers' own forward pass"):
        start(folder, dtype=dtype)


def reads_back(forward):
    return lambda self, x: forward(self, x if x.is_meta or x.isfinite().all() else x * 0)


def counts_steps(forward):
    calls = itertools.count()
    return lambda self, x: forward(self, x) + next(calls)


class NoReading(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator in (
            torch.ops.aten.is_nonzero.default,
            torch.ops.aten._local_scalar_dense.default,
        ):
            raise RuntimeError("called a synchronizing operation")
        return operator(*arguments, **options or {})


@contextlib.contextmanager
def tracing_for_graphs():
    """As in a CUDA graph, a replay repeats the operators and runs none of the model's Python."""
    gpu = harness.InterpretedGpu
    with (
        mock.patch.object(gpu, "record", lambda self, work: make_fx(work)()),
        mock.patch.object(gpu, "refusing_to_wait", lambda self: NoReading()),
        mock.patch("batchgen.engine.startup._warm_up"),
        mock.patch("batchgen.models.transformers_backend.loader.check_paged_logits"),
    ):
        yield


@pytest.mark.parametrize("where", [harness.INTERPRETED, harness.ON_GPU])
@pytest.mark.parametrize(
    ("fault", "reason"),
    [(None, None), (reads_back, "waits for the device"), (counts_steps, "gives other results")],
)
def test_only_code_that_replays_rightly_gets_graphs(
    saved, monkeypatch, caplog, where, fault, reason
):
    folder, layer = saved("olmo2"), olmo2_code().Olmo2MLP
    if fault:
        monkeypatch.setattr(layer, "forward", fault(layer.forward))
    with caplog.at_level(logging.DEBUG, "batchgen"), tracing_for_graphs():
        llm = start(folder, where)
    lines = [line for line in caplog.messages if line.startswith("Graphs: off")]
    assert [reason in line for line in lines] == ([True] if fault else [])
    assert (harness.engine_of(llm).runner.graphs is None) == bool(fault)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "dtype", "replays"),
    [
        ("olmo2", "float32", True),
        ("granite_swa", "float32", True),
        ("olmoe", "bfloat16", True),
        ("olmoe", "float32", False),  # PyTorch's grouped product then reads its offsets back.
    ],
)
def test_graphs_on_a_gpu(saved, family, dtype, replays):
    folder, prompts = saved(family), random_prompts([5, 30, 70])
    params = [SamplingParams(max_tokens=count, ignore_eos=True) for count in (24, 32, 40)]
    llm = start(folder, "cuda", dtype=dtype)
    results, logits = generate_with_logits(llm, prompts, params)
    graphs = harness.engine_of(llm).runner.graphs
    assert bool(graphs and graphs.recorded) == replays
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    expected = torch.cat([harness.reference_logits(reference, result) for result in results])
    errors = torch.tensor(
        [distance(*pair) for pair in zip(torch.cat(logits), expected, strict=True)]
    )
    assert errors.max() < 1e-5 if dtype == "float32" else errors.quantile(0.75) < 5e-2


NORM = "model.norm.weight"


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({NORM: None}, f"lacks the tensor {NORM}"),
        ({"model.spare.weight": torch.ones(3)}, "does not describe, such as model.spare.weight"),
        ({NORM: torch.ones(3)}, rf"{NORM} has shape \[3\], but config.json implies \[128\]"),
        ({NORM: torch.ones(128, dtype=torch.int8)}, f"{NORM} is torch.int8"),
        ({NORM: torch.full([128], torch.inf)}, "overflow"),
        ({"model.layers.1.mlp.experts.2.up_proj.weight": None}, "experts"),
        (
            {f"model.layers.1.mlp.experts.3.{p}_proj.weight": None for p in ("gate", "up")},
            "experts",
        ),
    ],
    ids=["missing", "extra", "misshapen", "integer", "infinite", "half an expert", "an expert"],
)
def test_every_tensor_is_accounted_for(saved, tmp_path, changes, reason):
    file = shutil.copytree(saved("olmoe"), tmp_path / "model") / "model.safetensors"
    tensors = load_file(saved("olmoe") / file.name) | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, file)
    with pytest.raises(BatchgenError, match=reason):
        start(file.parent)


def sampled(folder, **options):
    params = SamplingParams(max_tokens=8, ignore_eos=True)
    results = generate(start(folder, **options), random_prompts([5, 30]), params)
    assert not any(result.error for result in results)
    return tokens_of(results)


def test_a_pickled_checkpoint_loads_and_a_truncated_one_does_not(saved, tmp_path):
    folder = shutil.copytree(saved("gemma"), tmp_path / "model")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert sampled(folder) == sampled(saved("gemma"))
    (folder / "model.safetensors").write_bytes(b"\xff" * 20)
    with pytest.raises(BatchgenError, match="may be truncated"):
        start(folder)


@pytest.mark.parametrize("family", ["olmoe", "gemma", "apertus"])
def test_dummy_weights_are_the_same_each_time(tmp_path, family):
    config_of(family).save_pretrained(tmp_path)
    params, prompts = SamplingParams(max_tokens=2, ignore_eos=True), random_prompts([9])
    first, second = (
        generate_with_logits(start(tmp_path, load_format="dummy"), prompts, params)[1][0]
        for _ in range(2)
    )
    assert torch.equal(first, second)
    assert first.std() > 0


def test_global_state_is_neither_read_nor_changed(saved):
    folder, verbosity = saved("olmo3"), transformers.logging.get_verbosity()
    expected, random_state = sampled(folder), torch.get_rng_state()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            assert sampled(folder) == expected
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert transformers.logging.get_verbosity() == verbosity


def test_the_start_up_lines_name_transformers_and_deny_batch_invariance(saved, caplog):
    with caplog.at_level(logging.INFO, "batchgen"):
        start(saved("olmo2"))
    assert "Olmo2ForCausalLM from transformers" in caplog.text
    assert "Same bytes in any batch: no, transformers' layers" in caplog.text
    with pytest.raises(BatchgenError, match="--deterministic"):
        start(saved("olmo2"), deterministic=True)


def test_adapters_are_refused_before_the_weights_are_read(tmp_path):
    config_of("olmo2").save_pretrained(tmp_path)
    with pytest.raises(BatchgenError, match="--lora needs one of batchgen's own"):
        start(tmp_path, lora=tmp_path)


@pytest.mark.slow
def test_transformers_writes_nothing_to_stderr(saved):
    flags = ["--device", "cpu", "--prompt", "a b", "--max-tokens", 2, "--quiet"]
    out, err = harness.program("run", "--model", saved("olmoe"), *flags).communicate()
    assert json.loads(out)["error"] is None
    assert err == ""


@pytest.mark.parametrize("name", transformers_private.MEMBERS)
def test_a_private_member_of_transformers_is_there_or_is_named(monkeypatch, name):
    assert transformers_private.private(name) is not None
    gone = transformers_private.MEMBERS[name] + "_gone"
    monkeypatch.setitem(transformers_private.MEMBERS, name, gone)
    with pytest.raises(BatchgenError, match=f"transformers .* has no {gone}"):
        transformers_private.private(name)


def test_no_other_file_names_a_private_member_of_transformers():
    guarded = Path(transformers_private.__file__)
    classes = ["PreTrainedModel", "PreTrainedConfig", "PreTrainedTokenizerFast", "GenerationConfig"]
    theirs = {name for kind in classes for name in dir(getattr(transformers, kind))}
    private = {name for name in theirs - {*dir(torch.nn.Module)} if name.startswith("_")}
    private.discard("__dataclass_fields__")  # Python's own, on every dataclass
    documented = {"transformers", "transformers.utils", "transformers.modeling_rope_utils"}
    for path in set(guarded.parents[1].rglob("*.py")) - {guarded}:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
                assert node.attr not in private, path
            elif isinstance(node, ast.ImportFrom) and node.module.startswith("transformers"):
                assert node.module in documented, path
