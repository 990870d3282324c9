"""Models that see, against transformers, and all that must hold for images as it does for text."""

import functools
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import tiny_vision
from batchgen import BatchgenError, SamplingParams
from batchgen.attention.cpu_backend import CpuBackend
from batchgen.bench.pages import page
from batchgen.engine import images as image_queue
from batchgen.models.loader.files import ModelFiles
from batchgen.models.vision.families import VISION_FAMILIES, read_vision_family
from batchgen.models.vision.tower import Tower
from batchgen.runner.graphs import Graphs
from harness import INTERPRETED, ON_GPU, assert_balanced, distance, engine_of, generate, start
from tiny_vision import MODELS, chat, picture, reference_logits

GREEDY = SamplingParams(max_tokens=6, ignore_eos=True, logprobs=5)
A, B, C = picture(1), picture(2, 30, 70), picture(3)
BIDIRECTIONAL = ("gemma3", "gemma4")  # A step must have room for a whole image.
PARTS = [("ab", A, "cd", B, A, " a b"), (C, "what"), ("only text",), (A, "what")]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """saved(name) is a folder, transformers' model and its processor."""

    @functools.cache
    def save(name):
        folder = tmp_path_factory.mktemp(name)
        return folder, *tiny_vision.save(name, folder)

    return save


@pytest.fixture
def tower_runs():
    with mock.patch.object(Tower, "__call__", autospec=True, side_effect=Tower.__call__) as spy:
        yield spy


def pictures_in(parts):
    return [part for part in parts if not isinstance(part, str)]


def outputs_of(llm, all_parts, params=GREEDY):
    results = generate(llm, [chat(*parts) for parts in all_parts], params)
    assert [result.error for result in results] == [None] * len(results)
    return [result.outputs for result in results]


def assert_like_transformers(llm, whole, processor, all_parts, tolerance=2e-6):
    results = generate(llm, [chat(*parts) for parts in all_parts], GREEDY)
    for parts, result in zip(all_parts, results, strict=True):
        assert result.error is None
        [output] = result.outputs
        tokens = result.prompt_token_ids + output.token_ids[:-1]
        logits = reference_logits(whole, processor, tokens, pictures_in(parts))[
            -GREEDY.max_tokens :
        ]
        ids = torch.tensor([[top.token_id for top in entry.top] for entry in output.logprobs])
        found = torch.tensor([[top.logprob for top in entry.top] for entry in output.logprobs])
        assert distance(found, logits.log_softmax(1).gather(1, ids)) < tolerance
    return results


def test_every_family_has_a_tiny_model():
    assert {model[0] for model in MODELS.values()} == VISION_FAMILIES.keys()


@pytest.mark.parametrize("where", ["cpu", ON_GPU])
@pytest.mark.parametrize("name", MODELS)
def test_several_images_and_chunks_that_end_inside_them(saved, name, where):
    folder, whole, processor = saved(name)
    llm = start(folder, where, max_num_batched_tokens=75 if name in BIDIRECTIONAL else 23)
    results = assert_like_transformers(llm, whole, processor, PARTS)
    alone = start(folder, where, max_num_seqs=1, enable_prefix_caching=False)
    assert outputs_of(alone, PARTS) == [result.outputs for result in results]


@pytest.mark.slow
@pytest.mark.parametrize("where", [INTERPRETED])
@pytest.mark.parametrize("name", ["qwen3-vl", "gemma3"])
def test_the_gpu_kernels(saved, name, where):
    folder, whole, processor = saved(name)
    assert_like_transformers(start(folder, where), whole, processor, [(picture(4, 24, 16),)])


@pytest.mark.parametrize("where", ["cpu", ON_GPU])
@pytest.mark.parametrize("name", ["idefics3", "qwen3-vl"])
def test_steps_with_images_replay_a_graph(saved, name, where, monkeypatch):
    folder, params = saved(name)[0], SamplingParams(max_tokens=1, logprobs=5)
    all_parts = [("a" * (seed % 3), picture(seed)) for seed in range(8)]
    llm = start(folder, where, max_num_seqs=1, enable_prefix_caching=False)
    eager, runner = start(folder, where, enforce_eager=True), engine_of(llm).runner
    if where == "cpu":  # It then pads a step, and repeats the first call on refilled buffers.
        monkeypatch.setattr(CpuBackend, "can_replay", lambda *_: True)
        runner.graphs = Graphs(runner.platform, 1, runner.dtype, 256)
        runner._hidden = torch.empty(256, runner._hidden.shape[1])
    assert outputs_of(llm, all_parts, params) == outputs_of(eager, all_parts, params)
    assert runner.graphs.recorded  # Every step had an image.
    assert len(runner.images._tower_runner.graphs) == (name == "idefics3")


@pytest.mark.parametrize("where", ["cpu", ON_GPU])
@pytest.mark.parametrize("name", ["idefics3", "qwen3-vl", "gemma3"])
def test_bfloat16(saved, name, where):
    folder, whole, processor = saved(name)
    assert_like_transformers(start(folder, where, dtype="bfloat16"), whole, processor, PARTS, 5e-3)


def test_idefics3_has_the_tokens_of_its_processor(saved):
    folder, _, images = saved("idefics3")
    llm = start(folder)
    processor = transformers.Idefics3Processor(images, llm.get_tokenizer(), image_seq_len=4)
    text = processor.tokenizer.apply_chat_template(
        chat(*PARTS[0]), add_generation_prompt=True, tokenize=False
    )
    [result] = generate(llm, [chat(*PARTS[0])], GREEDY)
    expected = processor(text=text, images=pictures_in(PARTS[0]), add_special_tokens=False)
    assert result.prompt_token_ids == expected.input_ids[0]


@pytest.mark.parametrize("name", ["idefics3", "smolvlm"])
def test_idefics3s_tiles_are_its_processors_at_any_size(saved, name):
    (folder, _, processor), generator = saved(name), random.Random(0)
    for settings in ({}, {"size": {"longest_edge": 70}}, {"size": {"longest_edge": 11}}):
        family = read_vision_family(ModelFiles(str(folder)), settings)
        for seed in range(40):
            image = picture(seed, *(generator.randint(1, 120) for _ in "wh"))
            bare = dict(do_rescale=False, do_normalize=False, return_row_col_info=True)
            made, (pixels, grid) = processor(image, **bare, **settings), family.cut(image)
            assert grid == (made["rows"][0][0], made["cols"][0][0])
            assert np.array_equal(pixels, made["pixel_values"][0])


def test_gemma3s_newlines_join_those_beside_an_image(saved):
    folder, _, images = saved("gemma3")
    llm, parts = start(folder), ("a\n", A, B, "\nb", C, "c")
    tokenizer = llm.get_tokenizer()
    names = dict(boi_token="<start_of_image>", eoi_token="<end_of_image>", image_token="<image>")
    tokenizer = type(tokenizer).from_pretrained(folder, **names)
    processor = transformers.Gemma3Processor(images, tokenizer, image_seq_length=36)
    text = tokenizer.apply_chat_template(chat(*parts), add_generation_prompt=True, tokenize=False)
    [result] = generate(llm, [chat(*parts)], GREEDY)
    expected = processor(text=text, images=pictures_in(parts), add_special_tokens=False)
    assert result.prompt_token_ids == list(expected.input_ids[0])


@pytest.mark.parametrize("name", ["gemma3", pytest.param("gemma4", marks=pytest.mark.slow)])
def test_whole_images_in_any_step_and_cache(saved, name):
    """Also with a cached prefix that ends inside an image, and with windows in a pool apart."""
    folder, generator = saved(name)[0], random.Random(0)
    pieces = [A, B, C, "what", "ab" * 25]
    all_parts = [(*generator.choices(pieces, k=generator.randint(1, 4)), A) for _ in range(10)]
    expected = outputs_of(start(folder, max_num_seqs=1, enable_prefix_caching=False), all_parts)
    for step, cache in ((70, 448), (160, 448)):
        llm = start(folder, max_num_batched_tokens=step, kv_cache_tokens=cache)
        assert outputs_of(llm, all_parts) == expected
        assert_balanced(engine_of(llm).scheduler)
    with pytest.raises(BatchgenError, match="in one step: set --max-num-batched-tokens"):
        outputs_of(start(folder, max_num_batched_tokens=30), all_parts)


def test_mistral3_ends_each_row_with_a_break(saved):
    llm = start(saved("mistral3")[0])
    [result] = generate(llm, [chat(picture(0, 24, 16))], GREEDY)
    text = llm.get_tokenizer().decode(result.prompt_token_ids)
    assert "]<image><image><image>[IMG_BREAK]<image><image><image>[IMG_END]<|end|>" in text


@pytest.mark.parametrize("name", ["qwen3.5", "gemma3"])
def test_pre_emption_sampling_penalties_and_drafts_change_nothing(saved, name):
    folder = saved(name)[0]
    params = SamplingParams(
        max_tokens=90, ignore_eos=True, n=2, temperature=0.3, seed=1, repetition_penalty=1.1
    )
    all_parts = [(picture(seed), "what") for seed in range(4)]
    roomy, tight = start(folder, speculate=False), start(folder, kv_cache_tokens=448)
    outputs_of(tight, all_parts[:1])
    engine_of(tight).scheduler.horizon = 0  # It then admits more than will fit.
    assert outputs_of(tight, all_parts, params) == outputs_of(roomy, all_parts, params)
    assert engine_of(tight).stats.preemptions > 0
    assert_balanced(engine_of(tight).scheduler)


def test_pages_are_shared_by_content_and_only_so(saved, tower_runs):
    llm = start(saved("idefics3")[0])
    stats, other = engine_of(llm).stats, A.copy()
    other.putpixel((5, 5), (1, 2, 3))
    [first] = generate(llm, [chat(A, "what")], GREEDY)
    assert outputs_of(llm, [(other, "what")]) != [first.outputs]
    placeholder = llm.get_tokenizer().convert_tokens_to_ids("<image>")
    assert stats.cached_tokens == first.prompt_token_ids.index(placeholder)

    before = stats.cached_tokens
    assert outputs_of(llm, [(A.copy(), "what")]) == [first.outputs]
    assert stats.cached_tokens - before >= engine_of(llm).runner.page_size
    assert tower_runs.call_count == 2


def test_an_image_of_many_requests_is_encoded_once(saved, tower_runs):
    llm = start(saved("qwen2.5-vl")[0], max_num_batched_tokens=40)
    outputs_of(llm, [(f"question {number}", A) for number in range(12)])
    assert tower_runs.call_count == 1


def test_choices_continuations_and_prompt_logprobs(saved):
    folder, whole, processor = saved("qwen3-vl")
    llm, params = (
        start(folder),
        [dict(score_choices=["ab", "cd e"]), dict(score_continuation="cd e")],
    )
    params += [dict(prompt_logprobs=0, max_tokens=1), dict(structured_outputs={"regex": "[ab]{3}"})]
    chosen, scored, echoed, constrained = generate(
        llm, [chat(A, "what", B)] * 4, [SamplingParams(**fields) for fields in params]
    )
    tokens = scored.prompt_token_ids
    logprobs = reference_logits(whole, processor, tokens, [A, B]).log_softmax(1)
    own = logprobs[range(len(tokens) - 1), tokens[1:]]
    assert scored.score.logprob == pytest.approx(own[-scored.score.tokens :].sum().item(), abs=1e-5)
    assert chosen.choices[1].logprob == pytest.approx(scored.score.logprob, abs=1e-5)
    found = torch.tensor([entry.logprob for entry in echoed.prompt_logprobs[1:]])
    assert distance(found, own[: -scored.score.tokens]) < 2e-6
    assert len(constrained.outputs[0].text.strip()) == 3


def test_text_loads_no_tower_and_an_image_takes_room_from_the_cache(saved):
    with mock.patch("batchgen.platforms.host_memory.room", return_value=2**30):
        sizes = dict(kv_cache_tokens=None, max_num_seqs=4096, max_num_batched_tokens=4096)
        llm = start(saved("idefics3")[0], **sizes)
        core = engine_of(llm)
        expected = outputs_of(llm, [("only text",)])
        assert core.runner.images is None
        before = core.runner.kv_cache.nbytes
        assert outputs_of(llm, [("only text",), (A,), ("only text",)])[::2] == expected * 2
    tower = core.runner.images.tower
    assert before - core.runner.kv_cache.nbytes >= tower.working_bytes + tower.cache_bytes


def test_pixels_in_memory_are_bounded(saved, monkeypatch):
    monkeypatch.setattr(image_queue, "_MAX_THREADS", 1)
    llm = start(saved("llava")[0], max_num_seqs=2)
    queue, held = llm._llm_engine._images, []
    add = queue.add
    queue.add = lambda *arguments: (add(*arguments), held.append(len(queue._cuts)))
    outputs_of(llm, [(picture(seed),) for seed in range(30)])
    assert len(held) == 30
    assert max(held) <= 2 + image_queue._IMAGES_PER_THREAD
    assert (queue._cuts, queue._bytes) == ({}, 0)


def test_on_a_gpu_images_are_read_only_as_fast_as_steps_hide_it(saved, monkeypatch):
    llm = start(saved("llava")[0])
    engine, rooms = llm._llm_engine, []
    poll = engine.poll

    def polled():
        results = poll()
        with monkeypatch.context() as patch:
            patch.setattr(engine.config.platform, "device", torch.device("cuda"))
            if engine.num_running:
                rooms.append(engine.room())
        return results

    engine.poll = polled
    outputs_of(llm, [(A,), (B,)])
    assert max(rooms) <= 4
    rooms.clear()
    outputs_of(
        llm, [(A,), ("text",), ("more text",)], SamplingParams(max_tokens=6, ignore_eos=True)
    )
    assert max(rooms) > 100


def test_a_bad_request_fails_alone(saved):
    llm = start(saved("qwen3-vl")[0], max_model_len=90)
    strip = Image.new("RGB", (900, 2))
    raw = {"prompt": "no placeholder", "multi_modal_data": {"image": A}}
    prompts = [chat(A, B, C), chat(strip), raw, chat(A, "<image>")]
    long, thin, unmarked, fine = generate(llm, prompts, SamplingParams(max_tokens=99, min_tokens=0))
    assert (long.error.code, thin.error.code) == ("prompt_too_long", "invalid_image")
    assert "one <image> for each of its 1 images, and has 0" in unmarked.error.message
    assert fine.error is None
    assert fine.usage.prompt_tokens + fine.usage.completion_tokens <= 90


def test_images_past_the_context_are_not_all_decoded(saved, monkeypatch):
    monkeypatch.setattr(image_queue, "_MAX_THREADS", 1)
    llm, is_over = start(saved("llava")[0], max_model_len=60), threading.Event()
    processor, seen = llm._llm_engine._images.processor, []
    cut = processor.cut

    def slow_cut(image):  # The fifth stays in hand until the request has failed.
        seen.append(image)
        return cut(image) if len(seen) < 5 else is_over.wait(60)

    processor.cut = slow_cut
    [result] = generate(llm, [chat(*map(picture, range(20)))], GREEDY)
    is_over.set()
    assert result.error.message.startswith("the images up to number 4 have 64 tokens, too many")
    assert len(seen) <= 5


def test_models_that_cannot_see_refuse_by_name(checkpoint):
    [result] = generate(start(checkpoint()), [chat(A, "what")], GREEDY)
    assert result.error.message == "the model cannot take images: it has no vision tower"
    with pytest.raises(BatchgenError, match="--mm-processor-kwargs needs a model that takes"):
        start(checkpoint(), mm_processor_kwargs={"size": 3})


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("idefics3", {"do_image_splitting": False, "image_mean": [0.1, 0.2, 0.3]}),
        ("qwen3-vl", {"max_pixels": 700}),
    ],
)
def test_the_processors_settings(saved, name, settings):
    folder, whole, processor = saved(name)
    changed = type(processor).from_pretrained(folder, **settings)
    llm = start(folder, mm_processor_kwargs=settings)
    [result] = assert_like_transformers(llm, whole, changed, [(A,)])
    assert (
        result.usage.prompt_tokens
        < generate(start(folder), [chat(A)], GREEDY)[0].usage.prompt_tokens
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"max_pixel": 9}, "cannot set max_pixel"), ({"resample": "x"}, "cannot use --mm-processor")],
)
def test_wrong_settings_are_refused(saved, settings, message):
    with pytest.raises(ValueError, match=message):
        start(saved("qwen3-vl")[0], mm_processor_kwargs=settings)


def test_an_adapter_of_the_tower_refuses_images(saved, tmp_path):
    peft = pytest.importorskip("peft")
    folder, _, processor = saved("idefics3")
    for name, targets in (("both", ["q_proj"]), ("text", ["down_proj"])):
        settings = peft.LoraConfig(target_modules=targets, init_lora_weights=False)
        tuned = peft.get_peft_model(tiny_vision.Whole.from_pretrained(folder), settings)
        tuned.save_pretrained(tmp_path / name)
    llm = start(folder, lora={"": tmp_path / "text", "both": tmp_path / "both"})
    assert_like_transformers(llm, tuned.merge_and_unload(), processor, [(A, "what")])
    [result] = generate(llm, [chat(A)], SamplingParams(lora="both"))
    assert "a vision tower cannot take adapters" in result.error.message


@pytest.mark.slow
@pytest.mark.parametrize("where", ["cpu", ON_GPU])
@pytest.mark.parametrize(
    ("name", "question"),
    [
        ("HuggingFaceTB/SmolVLM-256M-Instruct", "What does this show?"),
        ("ibm-granite/granite-docling-258M", "Convert this page to docling."),
    ],
)
def test_greedy_tokens_on_real_weights(name, question, where):
    """Ten pages and ten pictures. To save time on a CPU, only the last has several tiles there."""
    pages = [page(seed, 420, 540) for seed in range(10)]
    pictures = [picture(seed, 400, 300) for seed in range(9)]
    wide = [picture(9, 900, 300)]
    runs = [({}, [pages, pictures, wide])]
    if where == "cpu":
        runs = [({"do_image_splitting": False}, [pages, pictures])]
        runs += [({"size": {"longest_edge": 1024}}, [wide])]
    whole = tiny_vision.Whole.from_pretrained(name, dtype=torch.float32).to(where)
    processor = transformers.AutoProcessor.from_pretrained(name, backend="pil")
    text = processor.apply_chat_template(chat(A, question), add_generation_prompt=True)

    def reference(batch, settings):
        """Images of one size need no padding."""
        prepare = functools.partial(processor, text=text, return_tensors="pt", **settings)
        first = prepare(images=batch[:1])  # It sets the tokenizer up, which is not thread-safe.
        with ThreadPoolExecutor() as pool:
            each = [first, *pool.map(lambda one: prepare(images=[one]), batch[1:])]
        inputs = {key: torch.cat([one[key].to(where) for one in each]) for key in first}
        with torch.backends.cudnn.flags(allow_tf32=False):
            return whole.generate(**inputs, max_new_tokens=16, do_sample=False).tolist()

    texts = set()
    for settings, batches in runs:
        llm = start(name, where, mm_processor_kwargs=settings, kv_cache_tokens=2**15)
        prompts = [chat(one, question) for batch in batches for one in batch]
        results = generate(llm, prompts, SamplingParams(max_tokens=16))
        expected = [tokens for batch in batches for tokens in reference(batch, settings)]
        for result, tokens in zip(results, expected, strict=True):
            [output] = result.outputs
            found = result.prompt_token_ids + output.token_ids
            assert found == tokens[: len(found)]
            assert set(tokens[len(found) :]) <= {whole.generation_config.pad_token_id}
            texts.add(output.text)
    assert len(texts) > 4
