"""cuBLAS runs a layer only at shapes where it gave our kernel's bits. Here it is a stand-in."""

from types import SimpleNamespace

import pytest
import torch

ROWS = 128


@pytest.fixture
def library(kernel_device, monkeypatch):
    """It gives our bits, but for one output in a batch of `2 * ROWS`, and refuses `3 * ROWS`."""
    from batchgen.ops import checked_cublas
    from batchgen_kernels import linear

    state = SimpleNamespace(calls=[], is_recording=False)

    def multiply(x, weight, bias):
        out = linear.linear(x, weight, bias)[0]
        state.calls.append(len(out))
        if len(out) == 3 * ROWS:
            raise RuntimeError("not supported")
        out[-1, -1] += len(out) == 2 * ROWS
        return out

    monkeypatch.setattr(checked_cublas, "TRIED_AT_CALL", 2)
    monkeypatch.setattr(checked_cublas, "_cublas", multiply)
    monkeypatch.setattr(checked_cublas, "_is_worth_trying", lambda *_: True)
    monkeypatch.setattr(checked_cublas, "is_recording", lambda: state.is_recording)
    return state


def runner(weight):
    from batchgen.ops.triton_ops import TritonOps

    ops = TritonOps(torch.float16, invariant=True)
    layer = ops.linear(weight, None)
    return lambda rows: layer(ops.operand(weight.new_ones(rows, 16).half(), to=layer))


@pytest.mark.parametrize(("rows", "calls"), [(ROWS, 3), (2 * ROWS, 1), (3 * ROWS, 1)])
def test_a_shape_is_tried_once_if_it_recurs_and_never_in_a_graph(
    kernel_device, library, rows, calls
):
    run = runner(torch.eye(16, device=kernel_device))
    assert run(rows).eq(1).all() and not library.calls
    library.is_recording = True
    assert run(rows).eq(1).all() and not library.calls
    library.is_recording = False
    assert run(rows).eq(1).all() and run(rows).eq(1).all()
    assert library.calls == [rows] * calls


def test_weights_of_zeros_prove_nothing(kernel_device, library):
    run = runner(torch.zeros(16, 16, device=kernel_device))
    assert not run(ROWS).any() and not run(ROWS).any()
    assert library.calls == [ROWS]
