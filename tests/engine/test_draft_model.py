"""A draft model changes no byte, shares the target's noise, and is given up if it does not pay."""

import itertools
import shutil
from collections import defaultdict
from dataclasses import replace
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpLayer

import harness
import tiny
from batchgen import BatchgenError, SamplingParams
from batchgen.runner.ngram_proposer import DraftCosts
from batchgen.scheduling.draft_policy import DraftChoice, ModelSize
from harness import assert_balanced, distance, engine_of, generate, random_prompts, start

STYLES = [
    dict(temperature=0),
    dict(temperature=1, top_p=0.9, n=2),
    dict(temperature=1, repetition_penalty=1.3, logit_bias={9: 2}),
    dict(temperature=1, structured_outputs={"regex": "[a-e]{20,40}"}, ignore_eos=False),
    dict(temperature=1, stop=["a", "e"], min_tokens=12, ignore_eos=False),
    dict(temperature=1, prediction=[5] * 9),
]
PROMPTS = random_prompts([1, 60, 130, 20, 50, 7])
PARAMS = [
    SamplingParams(**dict(max_tokens=60, logprobs=2, ignore_eos=True, seed=1) | style)
    for style in STYLES
]


def drafting(folder, where="cpu", never_gives_up=False, **options):
    """An engine that takes its tiny target for a large one, as drafts would not pay otherwise."""
    llm = start(folder, where, speculate=False, **options)
    core, model = engine_of(llm), engine_of(llm).config.draft_model
    speed = model.speed._replace(free_rows=256)
    model = model._replace(target_size=ModelSize(layers=1, dense_bytes=10**12), speed=speed)
    core.config = replace(core.config, draft_model=model)
    core.reset()
    if never_gives_up:
        core.scheduler.drafts.model.policy.observe = lambda *_: None  # It keeps its prior.
    return llm


def run(llm, prompts=PROMPTS, params=PARAMS):
    """The outputs, the draft tokens, and the share of them that were accepted."""
    stats = engine_of(llm).stats
    stats.draft_tokens = stats.accepted_draft_tokens = 0
    outputs = [result.outputs for result in generate(llm, prompts, params)]
    assert all(outputs)
    assert_balanced(engine_of(llm).scheduler)
    return outputs, stats.draft_tokens, stats.accepted_draft_tokens / max(1, stats.draft_tokens)


@pytest.mark.parametrize(
    "where", ["cpu", pytest.param("cpu, a step ahead", marks=pytest.mark.slow), harness.ON_GPU]
)
@pytest.mark.parametrize(
    ("target", "drafter"),
    [
        ("qwen3", "qwen3"),
        ("gemma3", "gemma3"),
        ("qwen3.5", "mistral"),
        pytest.param("qwen4-moe", "mistral", marks=pytest.mark.slow),
        pytest.param("glm4-moe-lite", "mistral", marks=pytest.mark.slow),
        pytest.param("glm4-moe-lite", "glm4-moe-lite", marks=pytest.mark.slow),
    ],
)
def test_a_draft_model_changes_no_byte(checkpoint, target, drafter, where):
    device = where.split(",")[0]
    expected, proposed, _ = run(start(checkpoint(target), device, speculate=False))
    assert proposed < 30  # from the prediction
    settings = [{}, dict(max_num_batched_tokens=24, kv_cache_tokens=320)]  # That one pre-empts.
    for options in settings:
        llm = drafting(
            checkpoint(target), device, True, draft_model=str(checkpoint(drafter)), **options
        )
        if "ahead" in where:
            engine_of(llm)._draft_costs = DraftCosts.on_gpu(0)
        found, proposed, _ = run(llm)
        assert found == expected and proposed > 60


@pytest.mark.parametrize("where", ["cpu", harness.ON_GPU])
def test_a_copy_of_the_model_is_always_right_even_when_sampling(checkpoint, where):
    llm = drafting(checkpoint(), where, draft_model=str(checkpoint()))
    params = SamplingParams(temperature=1, top_k=50, seed=3, max_tokens=200, ignore_eos=True)
    runner = engine_of(llm).runner
    with mock.patch.object(runner, "launch", wraps=runner.launch) as launch:
        _, proposed, accepted = run(llm, PROMPTS, params)
    assert accepted == 1 and proposed > 0.75 * 200 * len(PROMPTS)
    assert launch.call_count < 40  # No sequence sits out a step.


def test_a_draft_model_that_is_wrong_is_given_up(checkpoint):
    llm = start(checkpoint(), draft_model=str(checkpoint("mistral")), speculate=False)
    core = engine_of(llm)
    sizes = dict(target_size=ModelSize(24, 34 * 10**8), size=ModelSize(30, 3 * 10**8))
    core.config = replace(core.config, draft_model=core.config.draft_model._replace(**sizes))
    core.reset()
    params = SamplingParams(repetition_penalty=1.5, temperature=0, max_tokens=200, ignore_eos=True)
    _, proposed, accepted = run(llm, PROMPTS[:4], params)
    assert 0 < proposed < 30 and accepted < 0.3


def test_a_short_output_costs_the_draft_model_nothing(checkpoint):
    llm = drafting(checkpoint(), draft_model=str(checkpoint()))
    drafter = engine_of(llm).runner.drafter.model
    with mock.patch.object(drafter, "forward", wraps=drafter.forward) as forward:
        run(llm, PROMPTS, SamplingParams(max_tokens=8, ignore_eos=True))
        assert not forward.called
        run(llm, PROMPTS, SamplingParams(max_tokens=20, ignore_eos=True))
        assert forward.called


def with_head(source, folder):
    """A copy of a checkpoint with a random prediction head, and transformers' own for it."""
    model = harness.reference_model(source)
    index = model.config.layer_types.index("full_attention")
    layer = model.model.layers[index]
    head = MtpLayer(model.config, type(layer), type(layer.input_layernorm), index)
    generator = torch.Generator().manual_seed(5)
    for parameter in head.parameters():
        parameter.data.copy_(torch.randn(parameter.shape, generator=generator).bfloat16() / 8)
    published = {
        "enorm": "pre_fc_norm_embedding",
        "hnorm": "pre_fc_norm_hidden",
        "eh_proj": "fc",
        "mtp_block": "layers.0",
        "post_norm": "norm",
    }
    tensors = load_file(shutil.copytree(source, folder) / "model.safetensors")
    for name, tensor in head.state_dict().items():
        module, rest = name.split(".", 1)
        tensors[f"mtp.{published[module]}.{rest}"] = tensor.bfloat16()
    save_file(tensors, folder / "model.safetensors")
    return model, head


@torch.inference_mode()
def head_logits(model, head, tokens, drafts):
    """For the token after `tokens`, and then for the one after each of `drafts`."""
    hidden = model.model(torch.tensor([tokens[:-1]])).last_hidden_state
    found = []
    for turn in range(1 + len(drafts)):
        ids = torch.tensor([tokens[1:] + drafts[:turn]])
        positions = torch.arange(1, 1 + ids.shape[1])[None]
        mask = torch.full((1, 1, ids.shape[1], ids.shape[1]), -torch.inf).triu(1)
        is_3d = model.config.model_type != "qwen3_next"
        angles = model.model.rotary_emb(hidden, positions.expand(3, 1, -1) if is_3d else positions)
        last = head(model.model.embed_tokens(ids), hidden, angles, mask, positions, None)[:, -1:]
        hidden = torch.cat([hidden, last], 1)
        found.append(model.lm_head(last)[0, 0])
    return found


@pytest.mark.parametrize("where", ["cpu", harness.ON_GPU])
@pytest.mark.parametrize(
    "name",
    ["qwen3.5-moe", *(pytest.param(n, marks=pytest.mark.slow) for n in ("qwen3.5", "qwen3-next"))],
)
def test_a_prediction_head_has_the_logits_of_transformers(checkpoint, tmp_path, name, where):
    model, head = with_head(checkpoint(name), tmp_path / "model")
    llm = drafting(tmp_path / "model", where, True, draft_model="mtp", max_num_batched_tokens=32)
    runner, passes = engine_of(llm).runner, defaultdict(list)  # by step
    draw = runner.sampler.draw_drafts

    def spy(logits, rows, further):
        own, position = logits[0].cpu().clone(), int(rows.positions[0]) + int(further[0])
        drawn = draw(logits, rows, further)
        if position < 16:  # Drafts for the step after the last are never used.
            passes[launch.call_count].append((position, own, int(drawn[0])))
        return drawn

    [prompt] = random_prompts([70])  # It takes three chunks.
    params = SamplingParams(temperature=2, seed=0, max_tokens=16, ignore_eos=True)
    with (
        mock.patch.object(runner.sampler, "draw_drafts", spy),
        mock.patch.object(runner, "launch", wraps=runner.launch) as launch,
    ):
        [[output]], _, accepted = run(llm, [prompt], params)
    assert 0 < accepted < 1 and len(passes) > 3

    for own in passes.values():
        positions, logits, drafts = map(list, zip(*own, strict=True))
        expected = head_logits(model, head, prompt + output.token_ids[: positions[0]], drafts[:-1])
        assert max(map(distance, logits, expected)) < 1e-5


@pytest.mark.parametrize("where", ["cpu", harness.ON_GPU])
def test_a_prediction_head_changes_no_byte(checkpoint, tmp_path, where):
    with_head(checkpoint("qwen3.5"), folder := tmp_path / "model")
    prompts = [PROMPTS[2] + prompt for prompt in PROMPTS]  # They share a prefix.
    expected, _, _ = run(start(folder, where, speculate=False), prompts)
    for options in [{}, dict(max_num_batched_tokens=40, kv_cache_tokens=640)]:
        found, proposed, _ = run(
            drafting(folder, where, True, draft_model="mtp", **options), prompts
        )
        assert found == expected and proposed > 60


def test_a_prediction_head_rests_while_drafts_would_not_pay(checkpoint, tmp_path):
    with_head(checkpoint("qwen3.5"), folder := tmp_path / "model")
    expected, _, _ = run(start(folder, speculate=False))
    llm = drafting(folder, draft_model="mtp")
    core, rests = engine_of(llm), itertools.cycle([True] * 9 + [False] * 14)
    policy, head = core.scheduler.drafts.model.policy, core.runner.drafter.model
    with mock.patch.object(head, "forward", wraps=head.forward) as forward:
        policy.choose = lambda *_, **__: DraftChoice(0, 0)
        assert run(llm)[0] == expected and not forward.called
        policy.choose = lambda *_, **__: DraftChoice(0 if next(rests) else 1, 0)
        found, proposed, _ = run(llm)
        assert found == expected and proposed > 20


@pytest.mark.slow
@pytest.mark.parametrize("where", [harness.INTERPRETED])
def test_drafts_through_the_kernels_and_graphs(checkpoint, tmp_path, where):
    with_head(checkpoint("qwen3.5"), hybrid := tmp_path / "model")
    params = SamplingParams(max_tokens=16, ignore_eos=True)
    for folder, drafter in [(checkpoint(), str(checkpoint())), (hybrid, "mtp")]:
        [[expected]], _, _ = run(start(folder), [[4, 5, 6]], params)
        [[found]], proposed, _ = run(
            drafting(folder, where, draft_model=drafter), [[4, 5, 6]], params
        )
        assert found.token_ids == expected.token_ids and proposed


@pytest.mark.slow
@pytest.mark.parametrize("where", ["cpu", harness.ON_GPU])
def test_smollm2_drafts_for_a_larger_one(where):
    names = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "135M")]
    questions = ["Explain why the sky is blue.", "Write a Python function that reverses a list."]
    prompts = [[{"role": "user", "content": question}] for question in questions]
    params = [SamplingParams(temperature=t, seed=0, max_tokens=48, logprobs=1) for t in (0, 0.8)]
    expected = start(names[0], where, speculate=False).chat(prompts, params, use_tqdm=False)
    llm = drafting(names[0], where, draft_model=names[1])
    found = llm.chat(prompts, params, use_tqdm=False)
    assert [one.outputs for one in found] == [one.outputs for one in expected]
    assert engine_of(llm).stats.accepted_draft_tokens > 30


def test_an_unfit_draft_model_is_refused_by_name(checkpoint, tmp_path):
    def refusal(target, drafter):
        with pytest.raises(BatchgenError, match="--draft-model") as raised:
            start(checkpoint(target), draft_model=str(drafter))
        return str(raised.value)

    assert "recurrent layers" in refusal("qwen3", checkpoint("qwen3.5"))
    assert "model_type qwen3" in refusal("qwen3", "mtp")
    assert "without its mtp.* tensors" in refusal("qwen3.5", "mtp")
    small = tiny.save("qwen3", tmp_path / "small", vocab_size=200)
    assert "it has 200 tokens" in refusal("qwen3", small)
    other = shutil.copytree(checkpoint(), tmp_path / "other")
    file = other / "tokenizer.json"
    file.write_text(file.read_text().replace("<0x41>", "<other>"))
    assert transformers.AutoTokenizer.from_pretrained(other).get_vocab()["<other>"] == 68
    assert "its token 68 is '<other>', not '<0x41>'" in refusal("qwen3", other)


@pytest.mark.slow
@pytest.mark.parametrize("where", [harness.INTERPRETED])
def test_drafts_beside_an_fp8_cache(checkpoint, tmp_path, where):
    with_head(checkpoint("qwen3.5"), folder := tmp_path / "model")
    params = SamplingParams(max_tokens=16, ignore_eos=True)
    options = dict(dtype="float16", kv_cache_dtype="fp8")
    [[expected]], _, _ = run(start(folder, where, speculate=False, **options), [[4, 5, 6]], params)
    llm = drafting(folder, where, True, draft_model="mtp", **options)
    [[found]], proposed, _ = run(llm, [[4, 5, 6]], params)
    assert found.token_ids == expected.token_ids and proposed
