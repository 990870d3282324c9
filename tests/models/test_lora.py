"""LoRA against peft, its refusals, and what adapters mean to a job."""

import json
import re
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import harness
import invariance
import tiny
from batchgen import BatchgenError, SamplingParams
from batchgen.models.loader.files import ModelFiles
from batchgen.models.lora.adapter import Adapter, Factors, LoraConfig, adapter_files, read_adapter
from batchgen.models.lora.layers import LoraManager, PackedModules
from harness import distance, engine_of, generate_with_logits, random_prompts, start

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

WEIGHTS = "adapter_model.safetensors"
Q = "base_model.model.model.layers.0.self_attn.q_proj"
STYLES = {
    "wide": dict(target_modules="all-linear", r=8, lora_alpha=12),
    "narrow": dict(target_modules=["q_proj", "v_proj"], r=3, lora_alpha=5, use_rslora=True),
    "patterns": dict(
        target_modules="all-linear",
        exclude_modules=["gate_proj"],
        r=4,
        rank_pattern={"k_proj": 2, r"^model\.layers\.1\.mlp\.down_proj": 20},
        alpha_pattern={"layers.0.self_attn.o_proj": 30, "k_proj": 1},
    ),
    "one layer": dict(
        target_modules=["k_proj", "up_proj"], layers_to_transform=[1], layers_pattern="layers"
    ),
    "layer zero": dict(target_modules=["o_proj"], layers_to_transform=0),
    "regex": dict(target_modules=r".*\.0\.(self_attn\.[kv]|mlp\.down)_proj", lora_dropout=0.5),
    "fused": dict(target_modules=["c_attn"], fan_in_fan_out=True, r=5),
}


def save_adapter(model, folder, dtype=torch.float32, saving=None, **settings):
    made = peft.get_peft_model(
        harness.reference_model(model), peft.LoraConfig(task_type="CAUSAL_LM", **settings)
    )
    generator = torch.Generator().manual_seed(len(str(settings)))
    for name, parameter in made.named_parameters():
        if "lora_" in name:
            parameter.data = parameter.data.normal_(0, 0.1, generator=generator).to(dtype)
    made.save_pretrained(folder, **saving or {})
    return folder


@pytest.fixture(scope="session")
def adapter(checkpoint, tmp_path_factory):
    """adapter(style, model) is the folder of a random adapter. Tests must not change it."""
    made = {}

    def folder(style="wide", name="qwen3"):
        if (style, name) not in made:
            where = tmp_path_factory.mktemp("adapter")
            made[style, name] = save_adapter(checkpoint(name), where, **STYLES[style])
        return made[style, name]

    return folder


@pytest.fixture
def two(adapter):
    return {style: adapter(style) for style in ("wide", "narrow")}


def edited(source, folder, tensors=None, **changes):
    """A copy of an adapter, with changes to its config and tensors. None removes a tensor."""
    folder = tiny.copy(source, folder, "adapter_config.json", **changes)
    merged = load_file(source / WEIGHTS) | (tensors or {})
    save_file({name: x for name, x in merged.items() if x is not None}, folder / WEIGHTS)
    return folder


def worst_error(model, adapters, where="cpu", lengths=(1, 70), outputs=3, **options):
    """Against peft, for a batch that mixes the base model with every adapter."""
    llm, names = start(model, where, lora=adapters, **options), [None, *adapters]
    prompts = random_prompts([length for length in lengths for _ in names])
    params = [SamplingParams(max_tokens=outputs, ignore_eos=True, lora=name) for name in names]
    results, logits = generate_with_logits(llm, prompts, params * len(lengths))
    has_graphs = where != "cpu" and options.get("attention_backend") != "sdpa"
    assert not has_graphs or engine_of(llm).runner.graphs.recorded

    plain, errors = harness.reference_model(model), []
    for index, name in enumerate(names):
        reference = plain
        if name:
            base = harness.reference_model(model)
            reference = peft.PeftModel.from_pretrained(base, adapters[name], torch_device="cpu")
        for result, found in list(zip(results, logits, strict=True))[index :: len(names)]:
            exact = harness.reference_logits(reference, result)
            errors.append(distance(found, exact))
            assert not name or distance(harness.reference_logits(plain, result), exact) > 0.02
    return torch.tensor(errors).max()


@pytest.mark.parametrize(
    ("name", "styles"),
    [
        ("qwen3", ["wide", "narrow", "patterns", "one layer", "layer zero", "regex"]),
        ("gpt2", ["wide", "fused"]),
    ],
)
def test_a_mixed_batch_matches_peft(checkpoint, adapter, name, styles):
    adapters = {style: adapter(style, name) for style in styles}
    assert worst_error(checkpoint(name), adapters, max_num_batched_tokens=90) < 1e-5


# Each of these fuses, orders or names its linear layers in a way of its own.
QUICK = ["phi3", "gpt-neox", "opt", "gemma4", "qwen3.5-moe", "qwen3-next", "nemotron-h-latent"]


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in tiny.MODELS]
)
def test_every_family(checkpoint, tmp_path, name):
    ends = r"([qkvo]|qkv|out|gate|up|gate_up|down)_proj|query_key_value|dense\w*|c_\w+|fc[12]"
    ends += r"|in_proj\w*|shared_expert_gate|fc[12]_latent_proj|(q|kv)_[ab]_proj\w*"
    named = harness.reference_model(checkpoint(name)).named_modules()
    modules = [m for m, module in named if hasattr(module, "weight")]
    targets = [m for m in modules if re.search(rf"\.({ends})$", m) and "_tower" not in m]
    if name.startswith("nemotron"):  # peft refuses it, since Mamba's own kernel would skip it.
        targets = [m for m in targets if not m.endswith("out_proj")]
    if name == "qwen3-next" or name in tiny.LATENT:  # peft takes these for the routed experts.
        targets = [m for m in targets if not m.endswith(("gate_proj", "up_proj", "down_proj"))]
    folder = save_adapter(checkpoint(name), tmp_path, target_modules=targets)
    assert worst_error(checkpoint(name), {"a": folder}, lengths=[30]) < 1e-5


@pytest.mark.parametrize("where", [harness.SLOWLY_INTERPRETED])
def test_on_the_gpu_path(tmp_path, where):
    """Two at a time, so that one graph is replayed with different adapters."""
    model = tiny.save("qwen3", tmp_path / "model", num_hidden_layers=1)
    two = {
        name: save_adapter(model, tmp_path / name, **STYLES[name]) for name in ("wide", "narrow")
    }
    assert worst_error(model, two, where, [4], 2, max_num_seqs=2) < 1e-5


@pytest.mark.parametrize(
    "where",
    [
        "cpu",
        pytest.param("interpreted", marks=[*harness.INTERPRETED.marks, pytest.mark.slow]),
        harness.ON_GPU,
    ],
)
def test_latent_attention(tmp_path, where):
    """Its kv_b_proj is cut up by head, and so is an adapter's change to it."""
    model = tiny.save("deepseek-v3", tmp_path / "model", num_hidden_layers=1)
    targets = dict(a=["kv_b_proj"], b=["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"])
    two = {k: save_adapter(model, tmp_path / k, target_modules=v) for k, v in targets.items()}
    assert worst_error(model, two, where, [4], 2, max_num_seqs=2) < 1e-5


def test_in_bfloat16(checkpoint, two):
    assert worst_error(checkpoint(), two, lengths=[9], dtype="bfloat16") < 5e-2


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "backend", "bound"),
    [("float32", "triton", 1e-5), ("bfloat16", "sdpa", 5e-2), ("bfloat16", "triton", 5e-2)],
)
@pytest.mark.parametrize(("name", "style"), [("qwen3", "narrow"), ("gpt2", "fused")])
def test_on_a_gpu(checkpoint, adapter, name, style, dtype, backend, bound):
    adapters = {"a": adapter("wide", name), "b": adapter(style, name)}
    options = dict(dtype=dtype, attention_backend=backend, max_num_batched_tokens=200)
    assert worst_error(checkpoint(name), adapters, "cuda", [2, 63, 300], 24, **options) < bound


def test_other_ways_to_store_one(checkpoint, tmp_path):
    model, wide = checkpoint(), STYLES["wide"]
    adapters = {
        "bin": save_adapter(model, tmp_path / "a", saving=dict(safe_serialization=False), **wide),
        "bf16": save_adapter(model, tmp_path / "b", torch.bfloat16, **wide),
    }
    adapters["unexpanded"] = edited(adapters["bf16"], tmp_path, target_modules="all-linear")
    assert not (adapters["bin"] / WEIGHTS).exists()
    assert worst_error(model, adapters, lengths=[5]) < 1e-5


@pytest.mark.parametrize("where", ["cpu", harness.ON_GPU])
def test_a_layer_of_real_width(checkpoint, where):
    """A long sum comes in parts, many rows take other tiles, and outputs may be reordered."""
    ops, device = start(checkpoint(), where)._llm_engine.config.ops, torch.device(where)
    rows, generator = 8192 if where == "cuda" else 130, torch.Generator().manual_seed(0)
    x, weight, a, b = (
        torch.randn(shape, generator=generator)
        for shape in [(rows, 2048), (1024, 2048), (8, 2048), (256, 8)]
    )
    config = LoraConfig({"peft_type": "LORA", "target_modules": ["v"]}, "test")
    lora = LoraManager([Adapter("test", config, {"m.v": Factors(a, b, 0.3)})], ops, device)
    order = torch.randperm(1024, generator=generator)
    base = ops.linear(weight[order].bfloat16().to(device), None)
    layer = lora.wrap(base, PackedModules(["q", "v"], [768, 256], 2048, order), ["m."])

    adapters = torch.arange(rows, dtype=torch.int32) % 2
    exact = x.double() @ weight.bfloat16().double().T
    exact[1::2, 768:] += 0.3 * x[1::2].double() @ a.double().T @ b.double().T
    x, adapters = x.to(device), adapters.to(device)
    lora.row_adapters = adapters
    whole = layer.in_parts(x)
    assert distance(whole.sum(0).cpu(), exact[:, order]) < 1e-6
    assert torch.equal(whole[:, ::2], base.in_parts(ops.operand(x, to=base))[:, ::2])
    for count in (1, 2, 7, 40):
        lora.row_adapters = adapters[-count:]
        few = layer.in_parts(x[-count:])
        assert torch.equal(few, whole[:, -count:])


@pytest.mark.parametrize(
    ("where", "options"),
    [
        pytest.param("cpu", {}, marks=pytest.mark.slow),
        pytest.param("cuda", {}, marks=pytest.mark.gpu),
        pytest.param("cuda", dict(dtype="bfloat16", deterministic=True), marks=pytest.mark.gpu),
    ],
)
def test_the_same_bits_in_any_batch(checkpoint, two, monkeypatch, where, options):
    pairs = [
        (prompt, SamplingParams(**vars(params) | {"lora": [None, *two][i // 2 % 3]}))
        for i, (prompt, params) in enumerate(invariance.requests())
    ]
    monkeypatch.setattr(invariance, "requests", lambda: pairs)
    assert invariance.broken_factors(checkpoint(), where, lora=two, **options) == []


@pytest.mark.parametrize(
    "where",
    [
        "cpu",
        pytest.param("interpreted", marks=[*harness.INTERPRETED.marks, pytest.mark.slow]),
        harness.ON_GPU,
    ],
)
def test_the_base_model_keeps_its_bits(checkpoint, two, where):
    prompts = random_prompts([5, 6, 7])
    params = [SamplingParams(max_tokens=2, lora=name) for name in (None, *two)]
    _, mixed = generate_with_logits(start(checkpoint(), where, lora=two), prompts, params)
    _, (alone,) = generate_with_logits(start(checkpoint(), where), prompts[:1], params[0])
    assert torch.equal(mixed[0], alone)


def test_prefixes_are_shared_only_within_an_adapter(checkpoint, two):
    llm, prompts = start(checkpoint(), lora=two), random_prompts([200])
    unshared = start(checkpoint(), lora=dict(reversed(two.items())), enable_prefix_caching=False)
    for turn, name in enumerate([None, *two] * 2):
        params, before = (
            SamplingParams(max_tokens=2, lora=name),
            engine_of(llm).scheduler.cached_tokens,
        )
        found, exact = (generate_with_logits(x, prompts, params)[1][0] for x in (llm, unshared))
        assert torch.equal(found, exact)
        assert (engine_of(llm).scheduler.cached_tokens > before) == (turn >= 3)


def test_an_overflow_stays_with_its_adapter(checkpoint, adapter, tmp_path):
    huge = edited(adapter(), tmp_path, {f"{Q}.lora_A.weight": torch.full((8, 96), 3e38)})
    llm = start(checkpoint(), lora={"huge": huge, "fine": adapter()})
    params = [SamplingParams(max_tokens=2, lora=name) for name in (None, "fine", "huge")]
    results = harness.generate(llm, ["abc"] * 3, params)
    assert [r.error and r.error.code for r in results] == [None, None, "overflow"]


@pytest.fixture
def no_weights(checkpoint, tmp_path):
    """Whatever is refused with this model is refused before weights are needed."""
    ignore = shutil.ignore_patterns("*.safetensors")
    return shutil.copytree(checkpoint(), tmp_path / "base", ignore=ignore)


@pytest.mark.parametrize(
    "change",
    [
        {"use_dora": True},
        {"peft_type": "IA3"},
        {"peft_type": None},
        {"task_type": "SEQ_CLS"},
        {"modules_to_save": ["norm"]},
        {"bias": "all"},
        {"lora_bias": True},
        {"init_lora_weights": "pissa_niter_4"},
        {"init_lora_weights": "olora"},
        {"init_lora_weights": "loftq"},
        {"target_parameters": ["mlp.experts.down_proj"]},
        {"trainable_token_indices": [0]},
        {"alora_invocation_tokens": [5]},
        {"layer_replication": [[0, 2]]},
        {"an_option_of_next_year": 2},
        {"r": 0},
        {"lora_alpha": "8"},
        {"target_modules": "("},
        {"rank_pattern": {"q_proj": None}},
    ],
    ids=str,
)
def test_options_are_refused_by_name(no_weights, adapter, tmp_path, change):
    with pytest.raises(BatchgenError, match=f"the adapter .*\\b{next(iter(change))}\\b"):
        start(no_weights, lora=edited(adapter(), tmp_path, **change))


@pytest.mark.parametrize(("target", "cause"), [("embed_tokens", "embedding"), ("lm_head", "head")])
def test_other_targets_are_refused(checkpoint, no_weights, tmp_path, target, cause):
    folder = save_adapter(checkpoint(), tmp_path / "a", target_modules=["q_proj", target])
    with pytest.raises(BatchgenError, match=f"{cause} .*{target}"):
        start(no_weights, lora=folder)


def pair(module, inputs, outputs):
    sides = {"A": torch.ones(3, inputs), "B": torch.ones(outputs, 3)}
    return {f"{module}.lora_{side}.weight": x for side, x in sides.items()}


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({f"{Q}.lora_B.weight": None}, "lacks the tensor .*q_proj.lora_B"),
        ({f"{Q}.lora_A.weight": torch.ones(9, 96)}, "gives a rank of 3"),
        ({f"{Q}.lora_A.weight": torch.ones(3, 96, dtype=torch.int8)}, "torch.int8"),
        ({f"{Q}.lora_magnitude_vector": torch.ones(256)}, "lora_magnitude_vector"),
        (pair(Q + "2", 96, 256), "q_proj2, which its config does not target"),
        (pair(Q.replace("self_attn", "experts.0"), 96, 256), "mixture of experts"),
        (pair(Q, 64, 256), "maps 64 values to 256, and the model's maps 96 to 256"),
        (pair(Q.replace("0", "2"), 96, 256), "layers.2.self_attn.q_proj, which is not one of"),
        (dict.fromkeys(pair(Q, 1, 1)), "targets model.layers.0.self_attn.q_proj but has no"),
        ({f"{Q}.lora_B.weight": torch.full((256, 3), torch.inf)}, "not finite"),
    ],
)
def test_every_tensor_is_accounted_for(checkpoint, adapter, tmp_path, tensors, cause):
    folder = edited(adapter("narrow"), tmp_path, tensors)
    with pytest.raises(BatchgenError, match=cause):
        start(checkpoint(), lora=folder)


def factors_of(folder):
    return read_adapter(adapter_files(str(folder))).factors


def test_what_text_never_reaches_is_left_out(adapter, tmp_path):
    tower = pair("base_model.model.model.vision_tower.layers.0.self_attn.q_proj", 4, 4)
    folder = edited(adapter(), tmp_path, tower, an_option_of_next_year=None)
    assert factors_of(folder).keys() == factors_of(adapter()).keys()


def test_files_that_are_no_adapter(no_weights, adapter, tmp_path):
    folder = edited(adapter(), tmp_path)
    (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-9])
    cases = {folder: "truncated", folder / WEIGHTS: "is a file", no_weights: "adapter_config.json"}
    for path, cause in cases.items():
        with pytest.raises(BatchgenError, match=cause):
            start(no_weights, lora=path)
    for wrong in ([folder], {1: folder}, {"a": None}, ""):
        with pytest.raises(ValueError, match="--lora must be"):
            start(no_weights, lora=wrong)


def texts(lines):
    return [line["outputs"][0]["text"] for line in lines]


def test_lines_choose(run, two, tmp_path):
    flags = ["--lora", f"7={two['wide']}", "--lora", f"b={two['narrow']}"]
    choices = [{}, {"lora": ""}, {"lora": "7"}, {"options": {"lora": "b"}}, {"lora": "c"}]
    status, lines, err = run([{"prompt": "abc"} | choice for choice in choices], *flags)
    base, unset, wide, narrow = texts(lines[:4])
    assert status == 3 and base == unset and len({base, wide, narrow}) == 3
    assert lines[4]["error"]["code"] == "unknown_adapter"
    assert "'c': the adapters are '7', 'b'" in err and "the base model for requests" in err

    folder = shutil.copytree(two["wide"], tmp_path / "lr=1e-4")
    lines = run(['"abc"', {"prompt": "abc", "lora": "b"}], "--lora", folder, *flags[2:])[1]
    assert texts(lines) == [wide, narrow]

    bodies = [{"prompt": "abc", "temperature": 0, key: "b"} for key in ("lora", "model")]
    _, lines, err = run([{"custom_id": i, "body": b} for i, b in enumerate(bodies)], *flags)
    assert [line["response"]["body"]["choices"][0]["text"] for line in lines] == [narrow] * 2
    assert lines[1]["response"]["body"]["model"] == "b" and "names the model" not in err


def test_flags_that_clash(run):
    for first, second, cause in [("a=x", "a=y", "the name 'a'"), ("x", "y", "no name")]:
        status, _, err = run(['"a"'], "--lora", first, "--lora", second)
        assert status == 2 and cause in err


def test_check(cli, no_weights, adapter, tmp_path):
    file = tmp_path / "in.jsonl"
    file.write_text('{"prompt": "a", "lora": "a"}\n{"prompt": "a", "lora": "b"}')
    status, out, _ = cli("check", file, "--model", no_weights, "--lora", f"a={adapter()}")
    assert status == 3 and out.startswith("line 2: unknown_adapter")
    dora = edited(adapter(), tmp_path, use_dora=True)
    status, _, err = cli("check", file, "--model", no_weights, "--lora", dora)
    assert status == 1 and "use_dora" in err
    assert cli("check", file, "--lora", adapter())[0] == 2


def test_an_adapter_is_part_of_the_job(run, adapter, tmp_path):
    def job(lines, folder):
        flags = ["--lora", f"a={folder}"] if folder else []
        status, _, err = run(lines, "-o", tmp_path / "out.jsonl", *flags)
        return status, err

    folder = shutil.copytree(adapter(), tmp_path / "copy")
    lines = [{"prompt": "abc", "lora": "a"}, '"abc"', '"b"']
    assert job(lines, folder)[0] == 0
    assert "the job is unchanged" in job(None, folder)[1]
    status, err = job([*lines[:2], {"prompt": "b", "lora": "a"}], adapter())
    assert status == 0 and "2 done, 1 to go" in err  # The same files elsewhere are the same.
    assert job(None, folder)[0] == 0

    save_file({name: -x for name, x in load_file(adapter() / WEIGHTS).items()}, folder / WEIGHTS)
    status, err = job(None, folder)
    assert status == 1 and f"--lora a differs in {WEIGHTS}" in err
    status, err = job(None, None)
    assert status == 1 and "--lora a was" in err


def test_one_on_the_hub_is_known_by_its_commit(run, adapter, tmp_path, monkeypatch):
    repository = tmp_path / "hub" / "models--someone--adapter"
    (repository / "refs").mkdir(parents=True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def job_at(commit, lines):
        shutil.copytree(adapter(), repository / "snapshots" / commit)
        (repository / "refs" / "main").write_text(commit)
        return run(lines, "-o", tmp_path / "out.jsonl", "--lora", "someone/adapter")

    assert job_at("a" * 40, ['"abc"'])[0] == 0
    stored = json.loads((tmp_path / "out.jsonl").read_text())
    assert [stored] == run(None, "--lora", adapter())[1] != run(None)[1]
    status, _, err = job_at("b" * 40, None)
    assert status == 1 and "--lora's revision was" in err


CHAT = [{"messages": [{"role": "user", "content": "abc"}]}]


def replies(run, *flags):
    status, lines, err = run(CHAT, *flags)
    assert status == 0, err
    return texts(lines)


def with_template(source, folder, template="{{ messages[0].content }} says"):
    folder, tokenizer = edited(source, folder), tiny.tokenizer()
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder


def test_an_adapter_as_the_model(run, adapter, checkpoint, tmp_path):
    expected = run(CHAT, "--lora", adapter())[1]
    status, lines, err = run(None, "--model", adapter())
    assert status == 0 and lines == expected != run(None)[1]
    assert f"is a LoRA adapter of {checkpoint()}" in err

    own = with_template(adapter(), tmp_path)
    shutil.copy(checkpoint() / "config.json", own)  # Some trainers save this too.
    assert run(None, "--model", own)[1] == run(None, "--lora", own, "--tokenizer", own)[1] != lines


def test_an_adapter_as_the_model_is_part_of_the_job(run, adapter, tmp_path):
    folder = edited(adapter(), tmp_path)
    flags = ["--model", folder, "-o", tmp_path / "out.jsonl"]
    assert run(CHAT, *flags)[0] == 0
    assert "the job is unchanged" in run(None, *flags)[2]
    save_file({name: -x for name, x in load_file(adapter() / WEIGHTS).items()}, folder / WEIGHTS)
    status, _, err = run(None, *flags)
    assert status == 1 and f"differs in {WEIGHTS}" in err


@pytest.mark.parametrize(
    ("base", "options", "cause"),
    [
        (None, {}, "does not name its base model"),
        ("/gone/checkpoint-500", {}, "of /gone/checkpoint-500, but .* is not a folder"),
        ("a/b", {"lora": "other"}, "others cannot be added"),
    ],
)
def test_an_adapter_that_cannot_be_the_model(adapter, tmp_path, base, options, cause):
    folder = edited(adapter(), tmp_path, base_model_name_or_path=base)
    with pytest.raises(BatchgenError, match=f"is a LoRA adapter.*{cause}.*--lora {folder}"):
        start(folder, **options)


def test_an_adapter_saved_in_both_formats(run, adapter, tmp_path):
    folder, tensors = edited(adapter(), tmp_path), load_file(adapter() / WEIGHTS)
    torch.save(tensors, folder / "adapter_model.bin")
    assert replies(run, "--lora", folder) == replies(run, "--lora", adapter()) != replies(run)
    torch.save({name: 2 * x for name, x in tensors.items()}, folder / "adapter_model.bin")
    with pytest.raises(BatchgenError, match=rf"both {WEIGHTS} and adapter_model\.bin"):
        read_adapter(ModelFiles(str(folder)))


def test_an_adapter_beside_full_weights(run, adapter, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(), edited(adapter(), tmp_path), dirs_exist_ok=True)
    status, _, err = run(CHAT, "--model", folder)
    assert status == 1 and "(model.safetensors) and a LoRA adapter (adapter_config.json)" in err
    _, lines, err = run(None, "--model", folder, "--lora", folder)
    assert texts(lines) == replies(run, "--lora", adapter()) and "full weights" not in err


def test_an_adapter_with_its_own_template(run, adapter, checkpoint, tmp_path):
    own = with_template(adapter(), tmp_path / "own")
    same = with_template(adapter(), tmp_path / "same", tiny.TEMPLATE)
    status, _, err = run(CHAT, "--lora", own)
    assert status == 1 and f"add --tokenizer {own}" in err
    status, expected, _ = run(None, "--lora", same)
    assert status == 0 and run(None, "--lora", own, "--chat-template", tiny.TEMPLATE)[1] == expected
    assert run(None, "--lora", own, "--tokenizer", own)[0] == 0


def test_a_bodys_model_must_be_an_adapter_or_the_base(run, adapter, checkpoint):
    models = ["sql", str(checkpoint()), checkpoint().name, "sql-v2"]
    lines = [{"custom_id": name, "body": {"model": name, "prompt": "a"}} for name in models]
    results = run(lines, "--lora", f"sql={adapter()}")[1]
    assert [r["error"] and r["error"]["code"] for r in results] == [None] * 3 + ["unknown_adapter"]


def test_an_adapter_of_a_compiled_model(run, adapter, tmp_path):
    tensors = load_file(adapter() / WEIGHTS)
    wrapped = dict.fromkeys(tensors) | {f"_orig_mod.{name}": x for name, x in tensors.items()}
    folder = edited(adapter(), tmp_path, wrapped)
    assert replies(run, "--lora", folder) == replies(run, "--lora", adapter()) != replies(run)
