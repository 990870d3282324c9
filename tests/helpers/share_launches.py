"""`python share_launches.py FOLDER DTYPE RANKS`: what orders the sums of a step on Hopper.

It prints two lists, for one device and for rank 0 of several. A product's order follows its
kernel's arguments. A `tl.sum`'s follows the layout that the compiler picks, so those are compiled.
"""

import json
import re
import sys
from array import array
from unittest import mock

import torch
import triton

import harness
from batchgen.engine.leader import Followers
from batchgen.protocol.core import CoreRequest, Task
from compile_kernels import pretend

DECIDING = {"PIECES", "PARTS", "M", "N", "K", "KIND", "part_size", "KEYS", "SPAN", "LONG_SPAN"}
COMPILED = ("_rotate_and_cache", "_rotate_and_cache_latent", "_add_and_norm", "_gated_norm")


def summed_layouts(kernel):
    """The operand of each sum of floats, with its layout written out."""
    code = kernel.asm["ttgir"]
    layouts = dict(re.findall(r"^(#\w+) = (#ttg\..*)$", code, re.MULTILINE))
    sums = re.findall(r'"tt\.reduce"[^\n]*\n[^\n]*\n[^\n]*addf[^}]*\}\) : \((.*)\) ->', code)
    return [re.sub(r"#\w+", lambda name: layouts.get(name[0], name[0]), one) for one in sums]


def launches(folder, dtype, ranks, compile_only):
    found = []

    def run(kernel, *arguments, **keywords):
        name = kernel.fn.__name__
        if name in COMPILED:
            compile_only(kernel, *arguments, **keywords)
            found.append([name, summed_layouts(compiled[-1])])
        elif "K" in kernel.arg_names or "KEYS" in kernel.arg_names:
            named = dict(zip(kernel.arg_names, arguments, strict=False)) | keywords
            found.append([name, {key: named[key] for key in DECIDING & named.keys()}])

    def alone(followers, adapters):
        followers.group = mock.Mock(rank=0, size=ranks, everywhere=bool)
        followers.group.gather = lambda x: torch.cat([x] * ranks, -1)

    options = dict(dtype=dtype, deterministic=True, load_format="dummy", enforce_eager=True)
    options["kv_cache_tokens"] = 2**18  # room for both sequences' recurrent states
    with (
        mock.patch.object(Followers, "start", alone),
        mock.patch("batchgen.attention.selector.is_invariant", return_value=True),
    ):
        llm = harness.start(folder, "interpreted", tensor_parallel_size=ranks, **options)
    core = harness.engine_of(llm)
    for number, length in enumerate([1, 300]):
        core.add(number, [CoreRequest(Task.GENERATE, array("i", [number] * length), max_tokens=1)])
    with mock.patch.object(triton.JITFunction, "run", run):
        core.step()
    return found


if __name__ == "__main__":
    folder, dtype, ranks = sys.argv[1:]
    compiled = pretend(90)
    print(json.dumps([launches(folder, dtype, n, triton.JITFunction.run) for n in (1, int(ranks))]))
