"""`--cpu-offload-gb`: the same bytes, copies that are waited for, and the value that would work."""

import logging
import re
from unittest import mock

import pytest
import torch

import harness
import invariance
import tiny
from batchgen import LLM, BatchgenError, SamplingParams
from batchgen.ops.torch_ops import TorchOps
from batchgen.platforms.cpu import CpuPlatform
from harness import engine_of, generate_with_logits, random_prompts, start
from quantizers import quantize

GIB = 2**30
LAYERS = 7


class Card(CpuPlatform):
    """A device with `room` bytes. A copy spoils its buffer at once, and ends only when awaited."""

    built_in_kind, commits_memory_lazily, room, copies = "other", False, GIB, 0
    backends = ("sdpa",)

    def cpu_kernels_problem(self):
        return "it needs a CPU"

    def spare_bytes(self, utilization, weights):
        return self.room - weights

    def copy_in_background(self, chunks, into):
        self.copies += 1
        into.fill_(255)  # NaN, in every type
        return lambda: into.copy_(torch.cat(chunks))


def on_card(folder, room=GIB, **options):
    card = Card(torch.device("cpu"))
    card.room = room
    with mock.patch("batchgen.engine.config.platform_for", return_value=card):
        return LLM(folder, dtype="bfloat16", max_model_len=128, **options), card


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return tiny.save("qwen3-moe", tmp_path_factory.mktemp("deep"), num_hidden_layers=LAYERS)


def logits(llm, lengths=(3, 20), tokens=3):
    params = SamplingParams(max_tokens=tokens, ignore_eos=True)
    return torch.cat(generate_with_logits(llm, random_prompts(lengths), params)[1])


def model_of(llm):
    return engine_of(llm).runner.model


@pytest.mark.parametrize("name", ["glm4-moe-lite", "qwen4-moe"])
def test_latent_attention_and_residual_streams(tmp_path, name):
    folder = tiny.save(name, tmp_path, num_hidden_layers=3)
    llm, card = on_card(folder, cpu_offload_gb=1)
    assert torch.equal(logits(llm), logits(on_card(folder)[0])) and card.copies > 0


@pytest.mark.parametrize("share", [0.01, 0.2, 0.4, 0.7, 5])
def test_no_bit_changes(deep, share):
    usual, _ = on_card(deep)
    sizes = model_of(usual).offloader.layer_bytes
    llm, card = on_card(deep, cpu_offload_gb=share * sum(sizes) / GIB)
    assert torch.equal(logits(llm), logits(usual))
    assert card.copies > 0
    wanted = min(share, 1) * sum(sizes)
    assert wanted <= model_of(llm).offloader.host_bytes < wanted + 1.1 * max(sizes)


def test_after_an_interrupted_step(deep):
    llm, _ = on_card(deep, cpu_offload_gb=1)
    wanted, model = logits(llm), model_of(llm)
    engine_of(llm).reset()
    with torch.inference_mode():
        steps = model.offloader.in_turn(model.sublayers)
        for _ in range(LAYERS):
            next(steps)
    assert torch.equal(logits(llm), wanted)


def suggested(caught):
    return float(re.search(r"--cpu-offload-gb (\d+(\.\d+)?)", str(caught.value))[1])


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Random weights of 3 MB a layer, so that they matter beside a step's working memory."""
    folder = tmp_path_factory.mktemp("wide")
    tiny.model("qwen3").config.save_pretrained(folder)
    changes = dict(num_hidden_layers=12, layer_types=None, intermediate_size=5000)
    return tiny.copy(folder, tmp_path_factory.mktemp("copy"), **changes)


def test_the_error_gives_a_value_that_works(wide, caplog):
    options = dict(load_format="dummy", room=2**28 + 42 * 10**6)
    with pytest.raises(BatchgenError, match="no memory is left") as caught:
        on_card(wide, **options)
    with caplog.at_level(logging.INFO, "batchgen"):
        llm, _ = on_card(wide, cpu_offload_gb=suggested(caught), **options)
    assert "Offloaded: " in caplog.text
    assert logits(llm).isfinite().all()


def test_and_so_it_does_when_loading_runs_out(wide):
    options, made, linear = dict(load_format="dummy", room=2**28 + 42 * 10**6), [], TorchOps.linear

    def running_out(*arguments):
        made.append(None)
        if len(made) == 30:
            raise torch.OutOfMemoryError
        return linear(*arguments)

    with (
        mock.patch.object(TorchOps, "linear", running_out),
        mock.patch("batchgen.engine.startup.exhausted", return_value="the card"),
        pytest.raises(BatchgenError, match="do not fit in the free memory of the card") as caught,
    ):
        on_card(wide, **options)
    assert logits(on_card(wide, cpu_offload_gb=suggested(caught), **options)[0]).isfinite().all()


@pytest.mark.parametrize(
    ("value", "message"), [(1, "on a CPU"), (-1, "at least 0"), ("nan", "at least 0")]
)
def test_refusals(run, value, message):
    status, _, err = run([{"prompt": "a"}], "--cpu-offload-gb", value)
    assert status != 0
    assert "--cpu-offload-gb" in err
    assert message in " ".join(err.split())


@pytest.mark.slow
@pytest.mark.parametrize("where", [harness.INTERPRETED])
def test_packed_weights_on_the_gpu_path(checkpoint, tmp_path, where):
    source = tiny.save("mixtral", tmp_path / "source", num_hidden_layers=3)
    folder, _ = quantize(source, tmp_path, lambda name: None if "v_" in name else "int4-zeros")
    found = [logits(start(folder, where, cpu_offload_gb=size), [2], 2) for size in (0, 1)]
    assert torch.equal(*found)


@pytest.mark.gpu
def test_on_a_gpu(deep):
    pairs, held = invariance.requests(), torch.cuda.memory_allocated
    before, offloaded = held(), start(deep, "cuda", cpu_offload_gb=1, enforce_eager=True)
    between, usual = held(), start(deep, "cuda", enforce_eager=True)
    saved = (held() - between) - (between - before)
    assert saved > 0.8 * model_of(offloaded).offloader.saved_bytes > 0
    assert invariance.same(invariance.run(offloaded, pairs), invariance.run(usual, pairs))
