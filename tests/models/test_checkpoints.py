import json
import pickle
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import harness
import tiny
from batchgen import BatchgenError, SamplingParams
from batchgen.models.generation_config import model_defaults
from batchgen.models.loader.files import ModelFiles
from batchgen.models.loader.weight_files import weight_files
from batchgen.models.registry import FAMILIES
from harness import start

HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


def logits(folder):
    params = SamplingParams(max_tokens=1)
    return harness.generate_with_logits(start(folder), [[5, 6, 7]], params)[1][0]


def edited(source, tmp_path, edit):
    folder = tiny.copy(source, tmp_path)
    tensors = load_file(source / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")
    return folder


def as_pickle(source, tmp_path, extra=None, **options):
    folder = tiny.copy(source, tmp_path)
    (folder / "model.safetensors").unlink()
    tensors = load_file(source / "model.safetensors") | (extra or {})
    torch.save(tensors, folder / "pytorch_model.bin", **options)
    return folder


@pytest.mark.parametrize(
    ("edit", "factor"),
    [
        (lambda t: t.update({HEAD: t[EMBEDDING].clone()}), 1),
        (lambda t: t.update({HEAD: t[EMBEDDING] * 2}), 2),
        (lambda t: t.update({HEAD: t.pop(EMBEDDING)}), 1),
        (lambda t: t.update({"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(3)}), 1),
        (lambda t: t.update({name[6:]: t.pop(name) for name in list(t)}), 1),
    ],
    ids=["equal head", "different head", "only the head", "old buffer", "no prefix"],
)
def test_forms_of_a_tied_checkpoint(checkpoint, tmp_path, edit, factor):
    source = checkpoint("llama")
    assert torch.equal(logits(edited(source, tmp_path, edit)), factor * logits(source))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.pop(HEAD), "lacks the tensor lm_head.weight"),
        (lambda t: t.pop("model.layers.1.mlp.up_proj.weight"), "lacks the tensor layers.1.mlp.up"),
        (lambda t: t.update({"model.extra": torch.ones(1)}), "does not describe, such as extra"),
        (lambda t: t.update({"module." + HEAD: t[HEAD] * 2}), "lm_head.weight twice"),
        (lambda t: t.update({HEAD: t[HEAD][:5].clone()}), r"shape \[5, 96\]"),
        (lambda t: t.update({HEAD: t[HEAD].to(torch.int8)}), "torch.int8"),
    ],
)
def test_every_tensor_is_accounted_for(checkpoint, tmp_path, edit, message):
    with pytest.raises(BatchgenError, match=message):
        start(edited(checkpoint(), tmp_path, edit))


def renamed(rename):
    return lambda tensors: tensors.update({rename(n): tensors.pop(n) for n in list(tensors)})


@pytest.mark.parametrize(
    "rename",
    [
        "_orig_mod.{}".format,
        "module.{}".format,
        "module._orig_mod.{}".format,
        lambda name: name.replace(".mlp.", "._checkpoint_wrapped_module._orig_mod.mlp."),
    ],
)
def test_names_that_training_wrappers_leave(checkpoint, tmp_path, rename):
    folder = edited(checkpoint(), tmp_path, renamed(rename))
    assert torch.equal(logits(folder), logits(checkpoint()))


def test_such_names_in_transformers_code(checkpoint, tmp_path, monkeypatch):
    monkeypatch.delitem(FAMILIES, "qwen3")
    folder = edited(checkpoint(), tmp_path, renamed("_orig_mod.{}".format))
    assert torch.equal(logits(folder), logits(checkpoint()))


@pytest.mark.parametrize("name", ["llama", "qwen3", "gpt2"])
def test_a_reward_model(checkpoint, tmp_path, name):
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    load(checkpoint(name), num_labels=1).save_pretrained(tmp_path / "saved")
    tiny.tokenizer().save_pretrained(tmp_path / "saved")
    with pytest.raises(BatchgenError, match="reward model or classifier: use `batchgen classify`"):
        start(tmp_path / "saved", convert="none")
    with pytest.raises(BatchgenError, match=r"reward model .* the tensor score\.weight"):
        start(tiny.copy(tmp_path / "saved", tmp_path, architectures=None))


def save_shards(tensors, folder):
    names = {name: f"model-{i % 2}.safetensors" for i, name in enumerate(tensors)}
    for shard in set(names.values()):
        save_file({k: x.clone() for k, x in tensors.items() if names[k] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))


def save_pickle(tensors, folder):
    torch.save(tensors, folder / "pytorch_model.bin")


@pytest.mark.parametrize(
    ("save", "other"),
    [(save_shards, "model.safetensors.index.json"), (save_pickle, "pytorch_model.bin")],
)
def test_a_second_form_of_the_weights_must_be_the_same(checkpoint, tmp_path, save, other):
    source = checkpoint("llama")
    folder, tensors = tiny.copy(source, tmp_path), load_file(source / "model.safetensors")
    save(tensors | {HEAD: tensors[EMBEDDING]}, folder)  # It stores the tied head too.
    assert torch.equal(logits(folder), logits(source))
    save({name: x.half() for name, x in tensors.items()}, folder)
    assert torch.equal(logits(folder), logits(source))

    tensors[EMBEDDING][100, 7] += 0.1
    save(tensors, folder)
    with pytest.raises(BatchgenError, match=f"both model.safetensors and {other}.*{EMBEDDING}"):
        start(folder)


def test_an_index_with_no_weights_of_its_own(checkpoint, tmp_path):
    folder = tiny.copy(checkpoint(), tmp_path)
    for index, shard in (("model.safetensors",) * 2, ("pytorch_model.bin", "not-fetched.bin")):
        (folder / f"{index}.index.json").write_text(json.dumps({"weight_map": {HEAD: shard}}))
    assert torch.equal(logits(folder), logits(checkpoint()))
    (folder / "not-fetched.bin").write_text("a pointer to a large file")
    with pytest.raises(BatchgenError, match=r"has both .* may differ"):
        start(folder)


def test_a_hub_model_from_the_cache(checkpoint, tmp_path, monkeypatch):
    repository = tmp_path / "models--a--b"
    snapshot = shutil.copytree(checkpoint(), repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(snapshot.name)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (snapshot / "pytorch_model.bin").write_text("The hub's other format is never read.")
    files = ModelFiles("a/b")
    assert weight_files(files) == [snapshot / "model.safetensors"]

    save_shards({HEAD: torch.ones(1)}, snapshot)
    with pytest.raises(BatchgenError, match=r"both model\.safetensors and .*index\.json"):
        weight_files(files)
    (snapshot / "model.safetensors").unlink()
    assert weight_files(files) == [snapshot / "model-0.safetensors"]

    (snapshot / "generation_config.json").unlink()  # Its end tokens must not go missing unnoticed.
    with pytest.raises(BatchgenError, match=f"generation_config.json .* instead: {snapshot}"):
        files.find("generation_config.json")


def test_nemotrons_other_name_for_its_embedding(checkpoint, tmp_path):
    source = checkpoint("nemotron-h")

    def rename(tensors):
        [name] = [name for name in tensors if ".embedding" in name]
        tensors["backbone.embedding.weight"] = tensors.pop(name)

    assert torch.equal(logits(edited(source, tmp_path, rename)), logits(source))


def test_shards(checkpoint, tmp_path):
    tiny.model("qwen3").save_pretrained(tmp_path, max_shard_size="100KB")
    tiny.tokenizer().save_pretrained(tmp_path)
    shards = sorted(tmp_path.glob("*.safetensors"))
    assert len(shards) > 2 and torch.equal(logits(tmp_path), logits(checkpoint()))
    shards[1].unlink()
    with pytest.raises(BatchgenError, match=f"cannot find {shards[1].name}"):
        start(tmp_path)


@pytest.mark.parametrize("archive", [True, False])
def test_pytorch_model_bin(checkpoint, tmp_path, archive):
    folder = as_pickle(checkpoint("opt"), tmp_path, _use_new_zipfile_serialization=archive)
    try:
        torch.load(folder / "pytorch_model.bin", weights_only=True)
    except pickle.UnpicklingError:  # torch 2.16 reads the old format only by running its code.
        assert not archive
        with pytest.raises(BatchgenError, match=r"pytorch_model\.bin.*before PyTorch 1\.6"):
            start(folder)
    else:
        assert torch.equal(logits(folder), logits(checkpoint("opt")))


def test_a_pickle_runs_no_code(checkpoint, tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with pytest.raises(BatchgenError, match="more than tensors"):
        start(as_pickle(checkpoint(), tmp_path, {"payload": Payload()}))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "name", ["model.safetensors", "pytorch_model.bin", "config.json", "tokenizer.json"]
)
def test_a_truncated_file(checkpoint, tmp_path, name):
    folder = (as_pickle if name.endswith("bin") else tiny.copy)(checkpoint(), tmp_path)
    content = (folder / name).read_bytes()
    (folder / name).write_bytes(content[: len(content) // 2])
    with pytest.raises(BatchgenError, match=name.removesuffix(".json")) as caught:
        start(folder)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(model_type="t5"), "encoder-decoder"),
        (dict(rope_parameters=dict(rope_type="spiral", rope_theta=1e4)), "spiral"),
        (dict(quantization_config=dict(quant_method="hqq")), "quantization_config"),
        (dict(hidden_act="wavy"), "wavy"),
        (dict(num_key_value_heads=3), "num_key_value_heads"),
        (dict(hidden_size="wide"), "hidden_size"),
    ],
)
def test_a_config_that_cannot_be_honoured(checkpoint, tmp_path, changes, message):
    with pytest.raises(BatchgenError, match=message):
        start(tiny.copy(checkpoint(), tmp_path, **changes))


@pytest.mark.parametrize(
    "field",
    [
        dict(num_beams=2),
        dict(top_h=0.4),
        dict(max_time=2),
        dict(guidance_scale=2),
        dict(token_healing=True),
        dict(no_repeat_ngram_size=3),
        dict(forced_bos_token_id=0),
    ],
)
def test_a_generation_field_that_cannot_be_applied_is_refused(field):
    with pytest.raises(BatchgenError, match=f"{min(field)}=.*--generation-config none"):
        model_defaults(field)


def test_generation_fields_that_ask_for_nothing_are_accepted():
    defaults = transformers.GenerationConfig._get_default_generation_params()
    saved = {name: value for name, value in defaults.items() if value is not None}
    found = model_defaults(saved | dict(presence_penalty=0.0, bos_token_id=1, chat_format="chatml"))
    assert found == (SamplingParams(repetition_penalty=1), ())


def test_a_model_s_penalty_and_stop_strings_are_applied(run, checkpoint, tmp_path):
    plain = run(['"abc"'])[1]
    stop = plain[0]["outputs"][0]["text"][-1]
    for name, flags, field in [
        ("penalty", ["--presence-penalty", -2], dict(presence_penalty=-2)),
        ("stop", ["--stop", stop], dict(stop_strings=[stop])),
    ]:
        folder = tiny.copy(checkpoint(), tmp_path / name, "generation_config.json", **field)
        assert run(None, "--model", folder)[1] == run(None, *flags)[1] != plain
        assert run(None, "--model", folder, "--generation-config", "none")[1] == plain


def test_banned_tokens_give_what_transformers_gives(checkpoint, tmp_path):
    prompt, params = [5, 6, 7], SamplingParams(max_tokens=8, ignore_eos=True)
    first, *others = dict.fromkeys(
        start(checkpoint()).generate(prompt, params)[0].outputs[0].token_ids
    )
    padding = range(len(tiny.tokenizer()), harness.reference_model(checkpoint()).config.vocab_size)
    bans = dict(suppress_tokens=[first, *padding], bad_words_ids=[[token] for token in others])
    folder = tiny.copy(checkpoint(), tmp_path, "generation_config.json", **bans)
    wanted = harness.reference_model(folder).generate(torch.tensor([prompt]), max_new_tokens=8)
    found = start(folder).generate(prompt, params)[0].outputs[0].token_ids
    assert found == wanted[0, 3:].tolist() and not {first, *others} & set(found)
