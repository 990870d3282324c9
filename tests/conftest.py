import os

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:  # This must come before any kernel is imported.
    os.environ["TRITON_INTERPRET"] = "1"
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
