"""Embeddings and classifiers, against transformers and sentence-transformers."""

import json

import numpy as np
import pytest
import torch
import transformers

import tiny
from batchgen import BatchgenError
from batchgen.models.loader.files import ModelFiles
from harness import INTERPRETED, ON_GPU, engine_of, start
from tiny_pooling import ENCODERS, add_modules, matrix, reference, save_encoder, texts

TEXTS = texts(6)


def encoder(folder, where="cpu", **options):
    return start(folder, where, kv_cache_tokens=None, **options)


def embedded(llm, prompts):
    return matrix(llm.embed(prompts, use_tqdm=False))


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save_encoder("bert", tmp_path_factory.mktemp("bert"))


@pytest.mark.parametrize("where", ["cpu", ON_GPU])
@pytest.mark.parametrize("family", ENCODERS)
def test_an_encoder_matches_transformers(family, where, tmp_path):
    llm = encoder(save_encoder(family, tmp_path / "plain"), where)
    prompts = [*TEXTS, "ab [PAD] cd"]  # RoBERTa's positions skip that token.
    states = reference(tmp_path / "plain", map(llm.get_tokenizer(), prompts))
    assert abs(embedded(llm, prompts) - [one.mean(0) for one in states]).max() < 2e-6

    llm = encoder(save_encoder(family, tmp_path / "head", num_labels=1), where, truncate="right")
    pairs = [(a, b) for a in TEXTS[:4] for b in TEXTS[:4]]
    inputs = [llm.get_tokenizer()(*pair, truncation=True) for pair in pairs]
    results = llm.score(*zip(*pairs, strict=True), use_tqdm=False)
    assert [result.prompt_token_ids for result in results] == [one.input_ids for one in inputs]
    logits = np.concatenate(reference(tmp_path / "head", inputs, classifies=True))
    assert abs([result.score for result in results] - logits).max() < 3e-6


@pytest.mark.parametrize("where", [INTERPRETED])
def test_an_encoder_runs_on_the_gpus_kernels(where, tmp_path):
    save_encoder("modernbert", tmp_path, num_labels=2, num_hidden_layers=1)
    found, expected = (encoder(tmp_path, w).classify(["ab", "c"]) for w in (where, "cpu"))
    assert [one.probs for one in found] == [pytest.approx(one.probs, 1e-5) for one in expected]


@pytest.mark.parametrize("where", ["cpu", ON_GPU])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", ["mpnet", "modernbert"])
def test_an_encoder_gives_the_same_bytes_in_any_batch(family, dtype, where, tmp_path):
    save_encoder(family, tmp_path)
    prompts, options = texts(40), dict(dtype=dtype, deterministic=True, normalize=True)
    together = embedded(encoder(tmp_path, where, **options), prompts)
    for limits in (dict(max_num_seqs=1), dict(max_num_batched_tokens=200)):
        llm = encoder(tmp_path, where, **options, **limits)
        assert np.array_equal(embedded(llm, prompts[::-1])[::-1], together)
    assert abs(together - embedded(encoder(tmp_path, normalize=True), prompts)).max() < 0.02


@pytest.mark.parametrize("problem", [None, "multi_label_classification"])
def test_labels_have_probabilities(problem, tmp_path):
    labels = {0: "no", 1: "yes", 2: "maybe"}
    llm = encoder(save_encoder("bert", tmp_path, id2label=labels, problem_type=problem))
    logits = torch.tensor(np.array(reference(tmp_path, map(llm.get_tokenizer(), TEXTS), True)))
    expected = logits.sigmoid() if problem else logits.softmax(1)
    for result, row in zip(llm.classify(TEXTS, use_tqdm=False), expected, strict=True):
        assert result.probs == pytest.approx(dict(zip(labels.values(), row.tolist(), strict=True)))
        assert result.label == labels[row.argmax().item()]


@pytest.mark.parametrize("where", ["cpu", ON_GPU])
@pytest.mark.parametrize(
    ("name", "pooling"),
    [
        ("qwen3", "last"),
        ("qwen3", "mean"),
        ("llama", "max"),
        ("gpt2", "weighted_mean"),
        ("gemma3", "cls"),
        ("qwen3-next", "mean"),
    ],
)
def test_a_decoder_embeds(name, pooling, where, checkpoint):
    prompts = [[*range(3, 150), *range(3 + n, 3 + 2 * n)] for n in (1, 40, 7, 90)] + [[5]]
    reduce = {
        "last": lambda x: x[-1],
        "cls": lambda x: x[0],
        "mean": lambda x: x.mean(0),
        "max": lambda x: x.max(0),
        "weighted_mean": lambda x: np.average(x, 0, 1 + np.arange(len(x))),
    }[pooling]
    states = reference(checkpoint(name), [{"input_ids": prompt} for prompt in prompts])
    llm = start(checkpoint(name), where, convert="embed", pooling=pooling)
    together = embedded(llm, prompts)
    assert abs(together - [*map(reduce, states)]).max() < 2e-5
    assert (engine_of(llm).stats.cached_tokens > 0) == (pooling == "last")
    limits = dict(max_num_batched_tokens=37, kv_cache_tokens=512)
    in_chunks = start(checkpoint(name), where, convert="embed", pooling=pooling, **limits)
    assert np.array_equal(embedded(in_chunks, prompts), together)


@pytest.mark.slow
@pytest.mark.parametrize("where", [INTERPRETED])
def test_a_decoder_pools_on_the_gpus_kernels(where, checkpoint):
    options, prompts = dict(convert="embed", pooling="mean"), [[5, 6, 7], [8]]
    found, expected = (embedded(start(checkpoint(), w, **options), prompts) for w in (where, "cpu"))
    assert abs(found - expected).max() < 1e-5


@pytest.mark.parametrize("where", ["cpu", ON_GPU])
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_reward_model_scores_conversations(name, where, checkpoint, tmp_path):
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    model = load(checkpoint(name), num_labels=1, pad_token_id=tiny.EOS)
    tiny.randomised(model).save_pretrained(tmp_path)
    (tokenizer := tiny.tokenizer()).save_pretrained(tmp_path)
    question = {"role": "user", "content": TEXTS[0]}
    chats = [[question, {"role": "assistant", "content": text}] for text in TEXTS]
    inputs = [{"input_ids": tokenizer.apply_chat_template(chat)["input_ids"]} for chat in chats]
    inputs.append({"input_ids": [5, 6, tiny.EOS]})  # The head skips padding at the end.
    results = start(tmp_path, where).classify([*chats, [5, 6, tiny.EOS]], use_tqdm=False)
    logits = np.concatenate(reference(tmp_path, inputs, classifies=True))
    assert abs([result.score for result in results] - logits).max() < 2e-5


@pytest.mark.parametrize("mode", ["mean", "cls", "mean_sqrt_len_tokens", "weightedmean"])
def test_the_files_of_sentence_transformers(mode, bert, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    modules = library.sentence_transformer.modules
    torch.manual_seed(0)
    parts = [
        modules.Transformer(str(bert), max_seq_length=100),
        modules.Pooling(48, mode, include_prompt=False),
        modules.Dense(48, 20),
        *[modules.Normalize()] * (mode == "mean"),
    ]
    theirs = library.SentenceTransformer(modules=parts, prompts={"query": "abc x "}, device="cpu")
    theirs.save(str(tmp_path), create_model_card=False)
    found = embedded(encoder(tmp_path, prompt_name="query", truncate="right"), TEXTS)
    assert abs(found - theirs.encode(TEXTS, prompt_name="query")).max() < 1e-5

    long, short = encoder(tmp_path, dimensions=8, normalize=True).embed(TEXTS[:2], use_tqdm=False)
    assert long.error.code == "prompt_too_long" and "160 tokens" in long.error.message
    cut = theirs.encode(TEXTS[1], truncate_dim=8, normalize_embeddings=True)
    assert short.embedding == pytest.approx(cut.tolist(), abs=1e-5)


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        (("LayerNorm", {}), "Transformer, Pooling, LayerNorm"),
        (("Dense", {"activation_function": "torch.nn.Softsign"}), "activation Softsign"),
        (("Dense", {"use_residual": True}), "not a plain layer"),
    ],
)
def test_an_unknown_module_is_refused(module, cause, bert, tmp_path):
    folder = add_modules(tiny.copy(bert, tmp_path), ("Pooling", {}), module)
    with pytest.raises(BatchgenError, match=cause):
        encoder(folder)


def test_a_file_that_cannot_be_fetched_does_not_change_the_pooling(bert, monkeypatch):
    find = ModelFiles.find

    def unreachable(files, name):
        if name == "modules.json":
            raise BatchgenError("cannot fetch modules.json")
        return find(files, name)

    monkeypatch.setattr(ModelFiles, "is_reachable", lambda files, name: name != "modules.json")
    monkeypatch.setattr(ModelFiles, "find", unreachable)
    with pytest.raises(BatchgenError, match="cannot fetch modules"):
        encoder(bert)


def test_older_files_name_the_pooling_and_lower_the_case(bert, tmp_path):
    folder = add_modules(tiny.copy(bert, tmp_path), ("Pooling", {"pooling_mode_max_tokens": True}))
    (folder / "sentence_bert_config.json").write_text(json.dumps({"do_lower_case": True}))
    expected = embedded(encoder(bert, pooling="max"), "abc")
    assert np.array_equal(embedded(encoder(folder), "AbC"), expected)


def test_each_method_names_the_right_one(bert, checkpoint):
    with pytest.raises(ValueError, match="call `embed`"):
        encoder(bert).generate("a")
    with pytest.raises(ValueError, match='convert="embed"'):
        start(checkpoint()).embed("a")
    with pytest.raises(ValueError, match="no classification head"):
        encoder(bert, convert="classify")
    with pytest.raises(ValueError, match="--dimensions is 49, but the model has 48"):
        encoder(bert, dimensions=49)


REAL_TEXTS = [
    "A man is eating food.",
    "  Größe, 大小 и размер: 3½ km 🙂\n",
    "Berlin has 3,520,031 registered inhabitants in an area of 891.82 square kilometres. " * 9,
    "What a dreadful, tedious film, and it goes on and on. " * 60,
]
slow = pytest.mark.slow


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        pytest.param("sentence-transformers/all-mpnet-base-v2", marks=slow),
        pytest.param("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", marks=slow),
        pytest.param("intfloat/e5-small-v2", marks=slow),
        pytest.param("answerdotai/ModernBERT-base", marks=slow),
        pytest.param("FacebookAI/roberta-base", marks=slow),
        pytest.param("google-bert/bert-base-uncased", marks=slow),
    ],
)
def test_real_embeddings(name):
    theirs = pytest.importorskip("sentence_transformers").SentenceTransformer(name, device="cpu")
    found = embedded(encoder(name, truncate="right"), REAL_TEXTS)
    print(gap := abs(found - theirs.encode(REAL_TEXTS, batch_size=1)).max())
    assert gap < 1e-5


@slow
def test_a_real_reranker():
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "How many people live in Berlin?"
    theirs = pytest.importorskip("sentence_transformers").CrossEncoder(name, device="cpu")
    logits = theirs.predict([(query, text) for text in REAL_TEXTS], activation_fn=lambda x: x)
    results = encoder(name, truncate="right").score(query, REAL_TEXTS, use_tqdm=False)
    print(gap := abs([result.score for result in results] - logits).max())
    assert gap < 1e-4


@slow
def test_a_real_classifier():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    llm = encoder(name, truncate="right")
    inputs = [llm.get_tokenizer()(text, truncation=True) for text in REAL_TEXTS]
    margins = [positive - negative for negative, positive in reference(name, inputs, True)]
    results = llm.classify(REAL_TEXTS, use_tqdm=False)
    found = np.log([result.probs["POSITIVE"] / result.probs["NEGATIVE"] for result in results])
    print(gap := abs(found - margins).max())
    assert gap < 1e-4 and results[-1].label == "NEGATIVE"
