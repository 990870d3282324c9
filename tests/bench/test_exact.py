"""`batchgen bench exact`, and the main job under its check."""

import json
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import harness
from batchgen.bench import exact
from batchgen.bench.engines import Batchgen
from batchgen.bench.pages import GSM8K
from batchgen.bench.workloads import SMOLLM2
from batchgen.protocol.options import Options

NEAR_TIE = 1e-3  # in logits


@pytest.fixture
def check(cli, checkpoint, tmp_path, monkeypatch):
    """Runs the command on a table of four questions, all in this process."""
    monkeypatch.setattr(exact, "in_new_process", lambda name, work, *arguments: work(*arguments))
    (tmp_path / "in.csv").write_text("question\nab cd\nwhat is it\nb\nthe last one is longest\n")
    flags = ["--model", checkpoint(), "--device", "cpu", "--kv-cache-tokens", 4096]
    flags += ["-i", tmp_path / "in.csv", "--prompt-field", "question", "--chat", "--max-tokens", 6]
    return lambda *more: cli("bench", "exact", *flags, *more)


def test_float32_keeps_to_the_path(check):
    status, out, err = check("--peer", "transformers", "--json")
    assert status == 0, err
    report = json.loads(out)
    assert (report["requests"], report["dtype"], len(report["engines"])) == (4, "float32", 2)
    for row in report["engines"]:
        assert (row["answers_off_path"], row["largest_gap"], row["answers_changed"]) == (0, 0, 0)
        assert row["output_tokens"] == report["engines"][0]["output_tokens"] > 4
    assert "| Leave float64's path |" in check()[1]


def test_a_planted_fault_is_found_with_its_gap(check, checkpoint):
    prepare, planted = Batchgen.prepare, []

    def faulty(engine, items):
        answers = prepare(engine, items)()
        if not planted:  # The first run gets the second best as one answer's last token.
            prompt, (output,), _ = answers[1]
            logits = harness.reference_model(checkpoint())(torch.tensor([prompt + output[:-1]]))
            best = logits.logits[0, -1, :291].topk(2)
            output[-1] = int(best.indices[1])
            planted.append((best.values[0] - best.values[1]).item())
        return lambda: answers

    with mock.patch.object(Batchgen, "prepare", faulty):
        (row,) = json.loads(check("--json")[1])["engines"]
    assert (row["answers_off_path"], row["answers_changed"]) == (1, 1)
    assert row["largest_gap"] == pytest.approx(planted[0], abs=1e-4) and planted[0] > NEAR_TIE


@pytest.mark.parametrize("name", ["llama", "gemma3", "gpt-neox", "mixtral", "gpt-oss"])
def test_the_reference_is_float64_but_for_its_rotary_table(checkpoint, name):
    narrow = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            made = func(*args, **kwargs or {})
            if getattr(made, "dtype", None) == torch.float32 and made.ndim > 1:
                narrow.add(made.shape[0])
            return made

    reference = exact.Float64Reference(Options(model=str(checkpoint(name)), device="cpu"))
    answers = list(zip(*(harness.random_prompts(n) for n in ([9, 30], [5, 2])), strict=True))
    with Watch():
        together = reference.largest_gaps(answers)
    assert narrow == {1}  # The table alone has no row for each answer.
    alone = [reference.largest_gaps([answer])[0] for answer in answers]
    assert together == pytest.approx(alone, abs=1e-11) and min(alone) > 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--load-format", "dummy"], "--load-format is not for bench exact"),
        (["--temperature", 1], "--temperature is not for bench exact"),
        (["--model", "qwen3-8b"], "needs real weights"),
        (["--max-model-len", 4], "no request ran"),
    ],
)
def test_refusals(check, flags, message):
    status, _, err = check(*flags)
    assert status and message in err


@pytest.mark.gpu
def test_gsm8k_on_real_weights(cli, tmp_path):
    def run(name, *flags):
        job = ["--model", SMOLLM2, "--dtype", "float32", "-i", GSM8K, "--chat", "--max-tokens", 256]
        job += ["--device", "cuda", "--return-token-ids", "-o", tmp_path / name]
        status, _, err = cli("run", *job, *flags)
        assert status == 0, err
        assert "Attention: triton" in err and "Same bytes in any batch: yes" in err
        return (tmp_path / name).read_bytes()

    output = run("usual.jsonl", "--gpu-memory-utilization", 0.5)
    small = ["--max-num-seqs", 300, "--max-num-batched-tokens", 1000, "--kv-cache-tokens", 70000]
    assert run("other.jsonl", *small, "--no-enable-prefix-caching") == output

    lines = [json.loads(line) for line in output.splitlines()]
    answers = [(line["prompt_token_ids"], line["outputs"][0]["token_ids"]) for line in lines]
    gaps = exact.Float64Reference(Options(model=SMOLLM2, device="cuda")).largest_gaps(answers)
    print(f"{sum(gap > 0 for gap in gaps)} answers leave the path; largest gap {max(gaps):.2g}")
    assert len(gaps) == 1319 and max(gaps) < NEAR_TIE
