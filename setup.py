"""Compile the CPU kernels. Everything else about the package is in pyproject.toml.

They are optional: with no compiler the install goes on, and CPUs run PyTorch's operations.
"""

import runpy

from setuptools import Extension, setup

FOLDER = "kernels/batchgen_kernels/cpu"
builds = runpy.run_path(f"{FOLDER}/builds.py")

setup(
    ext_modules=[
        Extension(
            f"batchgen_kernels.cpu._{isa}",
            sources=[f"{FOLDER}/kernels.c"],
            depends=[f"{FOLDER}/{path.name}" for path in builds["sources"]()],
            extra_compile_args=builds["compiler_flags"](isa),
            extra_link_args=["-fopenmp", "-lm"],
            py_limited_api=True,  # ctypes loads them, so they serve any version of Python.
            optional=True,
        )
        for isa in builds["instruction_sets"]()
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
