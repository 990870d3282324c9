import pytest

from batchgen import LLM, BatchgenError
from batchgen.attention.selector import BackendSupport, SelectorConfig, choose

H100 = SelectorConfig("cuda", 90, "bfloat16", 128)


@pytest.mark.parametrize(
    ("changes", "backend", "reason"),
    [
        ({}, "flash", "triton is faster at the rest"),
        (dict(triton_problem="no compiler"), "flash", "first choice"),
        (dict(flash=BackendSupport("flash-attn-4 4.0", None)), "flash", "flash-attn-4 4.0, "),
        (dict(dtype="float32"), "triton", "fell back from flash: it has no float32"),
        (dict(flash=BackendSupport("", "undefined symbol")), "triton", "undefined symbol"),
        (dict(head_size=100), "triton", "multiples of 8"),
        (dict(deterministic=True), "triton", "--deterministic"),
        (dict(head_size=512), "triton", "up to 256"),
        (dict(head_size=576), "sdpa", "up to 512"),
        (dict(backends=("triton", "sdpa")), "triton", "first choice on this device"),
        (dict(backends=("gone", "sdpa")), "sdpa", "gone: it is not installed"),
        (dict(plugins={"theirs": BackendSupport("a 1", None)}), "flash", "prompts"),
        (dict(capability=75, triton_problem="old"), "sdpa", "Ampere (sm_80) or newer, not sm_75"),
        (dict(device="cpu", triton_problem="no GPU", deterministic=True), "sdpa", "CPUs"),
    ],
)
def test_automatic_choice(changes, backend, reason):
    choice = choose("auto", H100._replace(**changes))
    assert choice.backend == backend
    assert reason in choice.reason


def test_an_explicit_choice_is_obeyed_or_refused():
    assert choose("sdpa", H100).backend == "sdpa"
    assert choose("auto", H100).assisted and not choose("flash", H100).assisted
    with pytest.raises(
        BatchgenError, match=r"flash cannot be used: it has no float32\. Use triton"
    ):
        choose("flash", H100._replace(dtype="float32"))
    with pytest.raises(BatchgenError, match="no attention backend"):
        choose("auto", H100._replace(head_size=576, deterministic=True))


def test_a_plugin_keeps_the_deterministic_promise_or_is_refused():
    offers = {
        "steady": BackendSupport("a 1", None, invariant=True),
        "loose": BackendSupport("a 1", None),
    }
    here = H100._replace(plugins=offers, deterministic=True)
    assert choose("steady", here).backend == "steady"
    with pytest.raises(BatchgenError, match=r"loose cannot be used: .*--deterministic forbids"):
        choose("loose", here)


def test_the_variable_is_refused_before_weights_load(checkpoint, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_bytes((checkpoint() / "config.json").read_bytes())
    monkeypatch.setenv("BATCHGEN_ATTENTION_BACKEND", "flash")
    with pytest.raises(BatchgenError, match="flash cannot be used: it needs an NVIDIA GPU"):
        LLM(tmp_path, device="cpu")
    LLM(tmp_path, device="cpu", attention_backend="sdpa", load_format="dummy")
    monkeypatch.setenv("BATCHGEN_ATTENTION_BACKEND", "FLASH_ATTN")
    with pytest.raises(ValueError, match="BATCHGEN_ATTENTION_BACKEND must be one of"):
        LLM(tmp_path, device="cpu")
