"""Every kernel compiles for each GPU, fits its shared memory, and never uses TF32.

`make test-tritons` runs this with the oldest Triton and with the newest.
"""

import json
import os
import subprocess
import sys

import pytest

from harness import ROOT

SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
QUICK = [(int(os.environ.get("COMPILE_FOR", 90)), [])]
# sm_80 and sm_86 get the tiles and the instructions of sm_89, so every kernel once is enough.
THOROUGH = [
    pytest.param(c, [] if c < 89 else ["--thorough"], marks=pytest.mark.slow) for c in SHARED_KIB
]


@pytest.mark.parametrize(("capability", "flags"), QUICK + THOROUGH, ids=str)
def test_compiles(capability, flags):
    pytest.importorskip("triton")
    from batchgen_kernels.launch import KNOWS_GLUON

    script = ROOT / "tests" / "helpers" / "compile_kernels.py"
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, script, str(capability), *flags]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-3000:]
    kernels = json.loads(process.stdout)
    names = {k["name"] for k in kernels}
    assert len(names - {"_persistent_linear"}) == (33 if flags else 32)  # The last is `_scan`.
    assert ("_persistent_linear" in names) == (capability == 90 and KNOWS_GLUON)
    assert [k for k in kernels if k["shared"] > SHARED_KIB[capability] * 1024 or k["tf32"]] == []
    assert [k for k in kernels if k["overwrites_its_tile"]] == []
    assert [k for k in kernels if k["name"] == "_attend_latent" and k["reorders_terms"]] == []
    # Each instruction adds its terms in its own order, so the batch must not choose between them.
    *invariant, _tile_of_8_rows = kernels
    products = {tuple(k["products"]) for k in invariant if k["name"].endswith("_linear")}
    assert [len(used) for used in products] == [1], products
