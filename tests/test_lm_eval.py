"""lm-evaluation-harness with batchgen, against the harness's own `hf` model.

The tasks are made from questions of the GSM8K test set, by Cobbe et al. at OpenAI. Their MIT
licence is in data/.
"""

import json
import os
import subprocess
import sys
import time

import pytest

import tiny
from batchgen import BatchgenError
from harness import DATA

os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"  # `datasets` would report each local file's load.
pytest.importorskip("lm_eval")

from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM
from lm_eval.api.registry import get_model
from lm_eval.evaluator import evaluate
from lm_eval.tasks import TaskManager

from batchgen.lm_eval import BatchgenLM

LINES = (DATA / "gsm8k-sample.jsonl").read_text().splitlines()
QUESTIONS = [json.loads(line)["question"] for line in LINES]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TASKS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_text": "{{start}}",
        "doc_to_choice": "endings",
        "doc_to_target": "label",
        "num_fewshot": 1,
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "generation": {
        "output_type": "generate_until",
        "doc_to_text": "{{start}}",
        "doc_to_target": "{{endings[label]}}",
        "num_fewshot": 1,
        "generation_kwargs": {"until": ["?", "\n"], "max_gen_toks": 24, "do_sample": False},
        "metric_list": [{"metric": "chrf"}],
    },
    "perplexity": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{question}}",
        "metric_list": [{"metric": "word_perplexity"}, {"metric": "bits_per_byte"}],
    },
}


def write_tasks(folder, count):
    """Choose the last eight words of a question, write them, and predict all of it."""
    ends, rows = [" ".join(question.split()[-8:]) for question in QUESTIONS], []
    for n, question in enumerate(QUESTIONS[:count]):
        start, first = " ".join(question.split()[:-8]), n - n % 4
        endings = ends[first : first + 4]
        rows.append({"question": question, "start": start, "endings": endings, "label": n % 4})
    data = folder / "data.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    source = {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")}
    common = {"dataset_path": "json", "dataset_kwargs": source, "test_split": "test"}
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name} | common | task))
    return folder


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    return write_tasks(tmp_path_factory.mktemp("tasks"), 4)


@pytest.fixture(scope="module")
def letters(tmp_path_factory):
    """A model that writes no byte tokens, whose random runs would all decode to U+FFFD."""
    folder, model = tmp_path_factory.mktemp("model"), tiny.model("qwen3")
    model.lm_head.weight.data[3:259] = model.lm_head.weight.data[len(tiny.tokenizer()) :] = 0
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def both(model, **arguments):
    common = dict(pretrained=str(model), dtype="float32", device="cpu") | arguments
    return get_model("batchgen")(**common), get_model("hf")(**common, batch_size=8)


def scores_of(model, folder, name, chat):
    """The metrics, every response, and the seconds that it took."""
    loaded = TaskManager(include_path=str(folder), include_defaults=False).load([name])
    loaded["tasks"][name].set_fewshot_seed(0)
    began = time.perf_counter()
    done = evaluate(
        model, loaded, bootstrap_iters=0, apply_chat_template=chat, fewshot_as_multiturn=chat
    )
    seconds = time.perf_counter() - began
    metrics = {k: v for k, v in done["results"][name].items() if isinstance(v, float)}
    responses = [first for sample in done["samples"][name] for (first,) in sample["resps"]]
    return metrics, responses, seconds


def assert_same_responses(ours, theirs):
    """Relative, because the error of the hf model's float32 log-softmax adds up over tokens."""
    assert len(ours) == len(theirs) > 0
    for a, b in zip(ours, theirs, strict=True):
        assert a == (b if isinstance(b, str) else pytest.approx(b, rel=1e-4))


def assert_same_scores(models, folder, name, chat=False):
    ours, theirs = (scores_of(model, folder, name, chat) for model in models)
    assert ours[0] and ours[0] == pytest.approx(theirs[0], rel=1e-4)
    assert len(set(ours[1])) > 1
    assert_same_responses(ours[1], theirs[1])
    return ours, theirs


@pytest.fixture(scope="module")
def models(letters):
    return both(letters, max_length=200)  # Some prompts are cut, and some texts span windows.


@pytest.mark.parametrize(
    ("name", "chat"), [*((name, False) for name in TASKS), ("choice", True), ("generation", True)]
)
def test_the_same_scores_as_the_hf_model(models, tasks, name, chat):
    assert_same_scores(models, tasks, name, chat)


def requests_of(*arguments):
    return [Instance("loglikelihood", {}, each, index) for index, each in enumerate(arguments)]


EDGES = {
    "loglikelihood": [
        ("", "ab cd"),
        ("", "<s>ab"),
        ("<s>ab", " cd"),
        ("ab  ", "cd"),
        ("a", "bcd"),
        ("xyz" * 100, "é" * 100),
    ],
    "loglikelihood_rolling": [("",), ("x",), *(("x" * n,) for n in (197, 198, 199, 450))],
    "generate_until": [
        ("ab", {"until": "e", "max_gen_toks": 40}),
        ("cd", {"until": ["</s>", "<|end|>"], "max_new_tokens": 9, "num_beams": 1}),
        ("a b", {"max_gen_toks": 30, "repetition_penalty": 1.5, "temperature": 0}),
        ("x" * 300, {"max_gen_toks": 20, "min_new_tokens": 20}),
    ],
}


@pytest.mark.parametrize("method", EDGES)
def test_edges_are_tokenised_and_cut_as_the_hf_model_does(models, method):
    assert_same_responses(*(getattr(m, method)(requests_of(*EDGES[method])) for m in models))


def test_tokenizer_options(letters):
    pair = both(letters, add_bos_token=False, think_end_token="a")
    for method, arguments in [("loglikelihood", ("ab", " cd")), ("generate_until", ("b", {}))]:
        assert_same_responses(*(getattr(m, method)(requests_of(arguments)) for m in pair))
    assert tiny.BOS not in pair[0].tok_encode("ab")


def test_a_chat_template_of_ones_own(letters, models):
    template = "{{ messages[0].content }}{{ mood }}{{ raise_exception('no') if messages[1] }}"
    model = BatchgenLM(letters, chat_template=template, chat_template_kwargs={"mood": "!"})
    message = {"role": "user", "content": "ab"}
    assert model.apply_chat_template([message]) == "ab!" and model.chat_template(True) == template
    assert model.tokenizer_name != models[0].tokenizer_name
    with pytest.raises(BatchgenError, match="template failed: no"):
        model.apply_chat_template([message, message])


def test_repeats_of_a_sampled_request_differ(models):
    request = "ab", {"do_sample": True, "temperature": 1.0, "top_p": 0.9, "max_gen_toks": 12}
    assert len(set(models[0].generate_until(requests_of(*[request] * 4)))) == 4


def test_a_stopped_run_leaves_its_results_in_the_cache(letters, tmp_path):
    model = BatchgenLM(letters)
    cached = CachingLM(model, str(tmp_path / "cache.db"))
    requests = requests_of(("a", {"max_gen_toks": 2}), ("b", {"min_new_tokens": 300}))
    with pytest.raises(BatchgenError, match=r"a request failed: min_tokens is 300"):
        cached.generate_until(requests)
    assert list(cached.dbdict.values()) == model.generate_until(requests[:1])
    cached.dbdict.close()


def test_what_cannot_be_honoured_is_refused_by_name(letters, models):
    for arguments, cause in [
        ({"pretrained": None}, "pretrained="),
        ({"load_in_8bit": True}, "load_in_8bit"),
        ({"truncate": "left"}, "truncate"),
        ({"batch_size": "many"}, "batch_size"),
        ({"batch_size": 4, "max_num_seqs": 8}, "max_num_seqs"),
        ({"max_length": 64, "max_model_len": 128}, "max_model_len"),
        ({"think_end_token": 5}, "think_end_token"),
    ]:
        with pytest.raises(ValueError, match=cause):
            BatchgenLM(**{"pretrained": letters} | arguments)
    for settings, cause in [
        ({"num_beams": 4}, "num_beams"),
        ({"do_sample": True}, "temperature"),
        ({"max_gen_toks": 200}, "no room"),
    ]:
        with pytest.raises(ValueError, match=cause):
            models[0].generate_until(requests_of(("a", settings)))


@pytest.mark.slow
def test_the_command_line(letters, models, tasks, tmp_path):
    command = [sys.executable, "-m", "batchgen.lm_eval", "run", "--model", "batchgen"]
    command += ["--model_args", f"pretrained={letters},dtype=float32,max_length=200"]
    command += ["--tasks", tasks / "perplexity.yaml", "--output_path", tmp_path / "out.json"]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, check=True)
    written = json.loads(next(tmp_path.glob("out*.json")).read_text())
    expected = scores_of(models[1], tasks, "perplexity", False)[0]
    assert {k: written["results"]["perplexity"][k] for k in expected} == pytest.approx(
        expected, rel=1e-4
    )
    assert written["config"]["model_dtype"] == "torch.float32"


@pytest.mark.slow
def test_the_same_scores_on_a_real_model(tmp_path):
    """With -s, this prints the table in docs/lm-eval.md."""
    folder, pair, rows = write_tasks(tmp_path, 8), both(SMOL), []
    for name, chat in [*((name, False) for name in TASKS), ("generation", True)]:
        ours, theirs = assert_same_scores(pair, folder, name, chat)
        metric = next(iter(ours[0]))
        rows.append(
            f"| {name}{', chat' * chat} | {metric.removesuffix(',none')} | {ours[0][metric]:.6g} "
            f"| {theirs[0][metric]:.6g} | {ours[2]:.1f} s | {theirs[2]:.1f} s |"
        )
    print("", *rows, sep="\n")
