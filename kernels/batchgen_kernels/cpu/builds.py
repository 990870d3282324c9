"""How the CPU kernels are compiled. setup.py reads this file, so it imports no dependency."""

import platform
import zlib
from pathlib import Path

FOLDER = Path(__file__).parent
# For each architecture, its instruction sets from the narrowest up, with their compiler flags.
INSTRUCTION_SETS: dict[str, dict[str, list[str]]] = {
    "x86_64": {
        "generic": [],
        "avx2": ["-mavx2", "-mfma"],
        "avx512": ["-mavx512f", "-mavx512bw", "-mfma", "-mprefer-vector-width=512"],
    },
    "aarch64": {"generic": [], "neon": []},
}
_FLAGS = [
    "-O3",
    "-g0",
    "-fopenmp",
    "-fno-fast-math",  # These two keep every operation as it is written.
    "-ffp-contract=off",
    "-fno-math-errno",  # These two change no result, and let loops be vectorised.
    "-fno-trapping-math",
]


def instruction_sets(machine: str = platform.machine()) -> dict[str, list[str]]:
    return INSTRUCTION_SETS.get(machine, {})


def sources() -> list[Path]:
    return sorted(FOLDER.glob("*.[ch]"))


def source_digest() -> int:
    return zlib.crc32(b"".join(path.read_bytes() for path in sources()))


def compiler_flags(isa: str, machine: str = platform.machine()) -> list[str]:
    defines = [f"-DISA_{isa}", f"-DSOURCE_DIGEST={source_digest()}"]
    return [*_FLAGS, *instruction_sets(machine)[isa], *defines]
