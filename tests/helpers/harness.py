"""Ways to start an engine anywhere, to watch its logits, and to get independent ones."""

import os
import random
import subprocess
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from torch.overrides import TorchFunctionMode

from batchgen import LLM
from batchgen.platforms.cpu import CpuPlatform

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"
ON_GPU = pytest.param("cuda", marks=pytest.mark.gpu)
INTERPRETED = pytest.param(
    "interpreted",
    marks=pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU runs these kernels"),
)
SLOWLY_INTERPRETED = pytest.param("interpreted", marks=[*INTERPRETED.marks, pytest.mark.slow])

# In 16 bits, another attention than ours brings the linear kernels with no batch invariance.
LINEAR_KERNELS = [
    pytest.param(dict(attention_backend="sdpa"), id="any order"),
    pytest.param(dict(deterministic=True), id="invariant"),
]


class InterpretedGpu(CpuPlatform):
    """The GPU's kernels, padding and replay from fixed buffers, in Triton's interpreter."""

    built_in_kind, nvidia_capability, has_graphs = "cuda", 90, True
    backends = ("flash", "triton", "sdpa")

    def triton_problem(self):
        return None

    def natural_dtype(self, stored):
        return stored


def start(folder, where="cpu", **options):
    options = dict(dtype="float32", kv_cache_tokens=8192, max_num_seqs=64) | options
    if where != "interpreted":
        return LLM(folder, device=where, **options)
    pytest.importorskip("triton")
    platform = InterpretedGpu(torch.device("cpu"))
    with (
        mock.patch("batchgen.engine.config.platform_for", return_value=platform),
        # The start-up check would try the interpreter's sums, which are not a GPU's.
        mock.patch("batchgen.engine.startup.is_tested", return_value=True),
    ):
        return LLM(folder, **options)


def engine_of(llm):
    return llm._core


def generate(llm, prompts, params):
    return llm.generate(prompts, params, use_tqdm=False)


def tokens_of(results):
    return [[output.token_ids for output in result.outputs] for result in results]


def before_each_draw(llm, look):
    """A context in which `look(logits, request, position)` gets each row that is to be sampled."""
    sampler, requests = engine_of(llm).runner.sampler, {}
    fill_slots, draw = sampler.fill_slots, sampler.draw

    def remember(fills):
        requests.update(zip(fills.slots, fills.requests, strict=True))
        fill_slots(fills)

    def look_and_draw(logits, rows):
        for row, slot, position in zip(logits, rows.slots, rows.positions, strict=True):
            look(row, requests[slot], position)
        return draw(logits, rows)

    return mock.patch.multiple(sampler, fill_slots=remember, draw=look_and_draw)


def generate_with_logits(llm, prompts, params):
    """The results, and for each of these distinct prompts the logits [outputs, vocabulary]."""
    seen = {}

    def keep(logits, request, position):
        own = seen.setdefault(tuple(request.prompt), {})
        own[position] = logits.to("cpu", torch.float32, copy=True)

    with before_each_draw(llm, keep):
        results = generate(llm, prompts, params)
    return results, [
        torch.stack([seen[tuple(r.prompt_token_ids)][i] for i in range(r.usage.completion_tokens)])
        for r in results
    ]


def reference_model(folder, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


@torch.inference_mode()
def reference_logits(model, result):
    """What transformers gives at each position where `result` sampled a token."""
    output = result.outputs[0].token_ids
    tokens = torch.tensor([result.prompt_token_ids + output[:-1]], device=model.device)
    return model(tokens, logits_to_keep=len(output)).logits[0, -len(output) :].cpu()


class OnlyFloat64(TorchFunctionMode):
    """transformers casts to float32 in norms, routers and recurrent layers. This undoes that.

    Rotary angles stay in float32: models are trained with that rounding, and we keep it too.
    """

    def __init__(self, model):
        self.paused = False
        for name, module in model.named_modules():
            if name.endswith("rotary_emb"):
                module.register_forward_pre_hook(lambda *_: setattr(self, "paused", True))
                module.register_forward_hook(lambda *_: setattr(self, "paused", False))

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if self.paused:
            return function(*args, **kwargs or {})

        def widened(value):
            return torch.float64 if value is torch.float32 else value

        function = torch.Tensor.double if function is torch.Tensor.float else function
        out = function(*map(widened, args), **{k: widened(v) for k, v in (kwargs or {}).items()})
        if isinstance(out, torch.Tensor) and out.dtype == torch.float32:  # by default, as in zeros
            assert not any(isinstance(x, torch.Tensor) and x.dtype == out.dtype for x in args)
            return out.double()
        return out


def distance(found, exact):
    """Relative L2 error."""
    return float((found.double() - exact.double()).norm() / exact.double().norm())


def random_prompts(lengths, seed=0, vocabulary=280):
    generator = random.Random(seed)
    return [[generator.randrange(3, vocabulary) for _ in range(length)] for length in lengths]


def program(*arguments, **options):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "batchgen", *map(str, arguments)]
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    return subprocess.Popen(command, env=environment, text=True, **pipes | options)


def unfinished(scheduler):
    return scheduler.unfinished()


def assert_balanced(scheduler):
    """Each page and state is held, idle or free, and held by the running sequences alone."""
    kv_cache, slots = scheduler.kv_cache, scheduler.running.oldest_first()
    for table in filter(None, [*kv_cache.tables, kv_cache.states]):
        pool = table.pool
        assert pool._holders == Counter(page for slot in slots for page in table.pages_of(slot))
        assert sorted([*pool._holders, *pool._free, *pool._idle]) == list(range(pool.touched))
        assert pool.touched <= pool.capacity
        assert pool._page_of == {block_hash: page for page, block_hash in pool._hash_of.items()}
        assert pool._idle.keys() <= pool._hash_of.keys()
    sources = [source for own in kv_cache._sources._children.values() for source in own]
    for kind, by_page in enumerate(kv_cache._sources._by_page):
        assert len(by_page) == len(sources)
        assert by_page == {source[1][kind]: source for source in sources}
