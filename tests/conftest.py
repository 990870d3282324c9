import importlib.util
import json
import os

import pytest
import torch
import typer

from batchgen.cli.app import app

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:  # This must come before any kernel is imported.
    os.environ["TRITON_INTERPRET"] = "1"
    if importlib.util.find_spec("triton"):
        import fast_interpreter

        fast_interpreter.install()
os.environ.pop("BATCHGEN_ATTENTION_BACKEND", None)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.gpu) if HAS_GPU else "cpu"])
def kernel_device(request):
    """Where the Triton kernels run: the GPU, or else the interpreter."""
    pytest.importorskip("triton")
    return torch.device(request.param)


@pytest.fixture
def no_cpu_kernels(monkeypatch):
    """As if batchgen had been installed with no compiler."""

    def load(*_):
        raise OSError("they were not compiled")

    monkeypatch.setattr("batchgen_kernels.cpu.library.load", load)


@pytest.fixture(autouse=True)
def few_interpreted_rows(request, monkeypatch):
    """Each row takes the interpreter a third of a second. Only slow tests keep the warm-up."""
    if (
        hasattr(request.node, "callspec")
        and request.node.callspec.params.get("where") == "interpreted"
    ):
        from batchgen.runner import graphs

        monkeypatch.setattr(graphs, "_UNITS", ((16, 4), *graphs._UNITS))
        if not request.node.get_closest_marker("slow"):
            monkeypatch.setattr("batchgen.engine.startup._warm_up", lambda engine: None)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """checkpoint(name) is the folder of a tiny random model. Tests must not change it."""
    import tiny

    made = {}

    def folder(name="qwen3"):
        if name not in made:
            made[name] = tiny.save(name, tmp_path_factory.mktemp(name))
        return made[name]

    return folder


@pytest.fixture(scope="session")
def typer_command():
    """Typer would build every command's flags anew for each call, which is a third of a job."""
    return typer.main.get_command(app)


@pytest.fixture
def cli(capfd, typer_command):
    def call(*arguments):
        capfd.readouterr()
        with pytest.raises(SystemExit) as ended:
            typer_command([str(argument) for argument in arguments], prog_name="batchgen")
        return ended.value.code or 0, *capfd.readouterr()

    return call


@pytest.fixture
def run(cli, checkpoint, tmp_path):
    """run(lines or bytes, *flags) gives the exit status, the parsed stdout, and stderr."""

    def call(content, *flags, name="in.jsonl"):
        if isinstance(content, list):
            lines = (x if isinstance(x, str) else json.dumps(x) for x in content)
            content = "\n".join(lines).encode()
        if content is not None:  # None leaves the file as it is.
            (tmp_path / name).write_bytes(content)
        common = ["--model", checkpoint(), "--device", "cpu", "--max-tokens", 4]
        common += [] if "-i" in flags else ["-i", tmp_path / name]
        status, out, err = cli("run", *common, *flags)
        return status, [json.loads(line) for line in out.splitlines()], err

    return call


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """family(name, **options) is a tiny model that has that family's template and markers."""
    import scripted

    folders = {}

    def model(name, **options):
        if name not in folders:
            folders[name] = scripted.save(name, tmp_path_factory.mktemp(name))
        return scripted.Scripted(name, folders[name], **options)

    return model
