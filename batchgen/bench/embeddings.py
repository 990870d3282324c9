"""`batchgen bench embed`: the time from a list of texts to a matrix of vectors.

Each engine first embeds a sample, which compiles its kernels and finds its best batch size.
"""

import dataclasses
import functools
import importlib.metadata
import importlib.util
import math
import random
import re
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from batchgen import __version__
from batchgen.bench.engines import llm_for
from batchgen.bench.pages import questions
from batchgen.bench.process import in_new_process
from batchgen.engine.config import decide
from batchgen.platforms.base import dtype_name
from batchgen.protocol.errors import BatchgenError, UsageError
from batchgen.protocol.options import Options, flag_name, non_defaults

Embed = Callable[[list[str]], np.ndarray]

_MAX_SENTENCES = 20
_SAMPLE_SHARE = 25  # One text in this many is in the sample.
_COMPARED = 256  # vectors
_BATCH_SIZES = {"cpu": (8, 32), "cuda": (64, 256, 1024)}


def mixed_texts(count: int, seed: int) -> list[str]:
    """Distinct texts of GSM8K's sentences. Most have two or three, and a few have twenty."""
    sentences = [one for question in questions() for one in re.split(r"(?<=[.?]) +", question)]
    rng = random.Random(seed)
    sizes = [min(math.ceil(rng.lognormvariate(0.8, 0.8)), _MAX_SENTENCES) for _ in range(count)]
    return [" ".join([f"{i}.", *rng.choices(sentences, k=size)]) for i, size in enumerate(sizes)]


def _batchgen(options: Options) -> dict[str, Embed]:
    llm = llm_for(options)

    def embed(texts: list[str]) -> np.ndarray:
        results = llm.embed(texts, use_tqdm=False)
        if failure := next((result.error for result in results if result.error), None):
            raise BatchgenError(f"a text failed: {failure.message}")
        data = b"".join([vector for result in results for vector in result.vectors or ()])
        return np.frombuffer(data, np.float32).reshape(len(texts), -1)

    return {"": embed}


def _sentence_transformers(options: Options) -> dict[str, Embed]:
    model = importlib.import_module("sentence_transformers").SentenceTransformer(
        options.model,
        revision=options.revision,
        device=options.device,
        model_kwargs={"dtype": options.dtype},
    )
    return {
        f", batches of {size}": functools.partial(model.encode, batch_size=size)
        for size in _BATCH_SIZES["cpu" if options.device == "cpu" else "cuda"]
    }


def _vllm(options: Options) -> dict[str, Embed]:
    llm = importlib.import_module("vllm").LLM(
        options.model, revision=options.revision, dtype=options.dtype, runner="pooling"
    )

    def embed(texts: list[str]) -> np.ndarray:
        results = llm.encode(texts, pooling_task="embed", use_tqdm=False)
        return np.stack([result.outputs.data.float().numpy() for result in results])

    return {"": embed}


ENGINES = {"batchgen": _batchgen, "sentence-transformers": _sentence_transformers, "vllm": _vllm}


def _timed(embed: Embed, texts: list[str]) -> tuple[float, np.ndarray]:
    began = time.perf_counter()
    vectors = embed(texts)
    return time.perf_counter() - began, vectors[:_COMPARED].astype(np.float32)


def measure(
    engine: str, options: Options, texts: list[str]
) -> Iterator[tuple[str, float, np.ndarray]]:
    """Yields once: the fastest setting on the sample, the seconds, and the first vectors."""
    ways, sample = ENGINES[engine](options), texts[::_SAMPLE_SHARE]
    next(iter(ways.values()))(sample)
    best = min(ways, key=lambda name: _timed(ways[name], sample)[0])
    yield best, *_timed(ways[best], texts)


def time_embedding(options: Options, count: int, peers: list[str], repeats: int) -> dict[str, Any]:
    """The report that `--json` prints."""
    for peer in peers:
        if not importlib.util.find_spec(peer.replace("-", "_")):
            raise BatchgenError(f"--peer {peer} is not installed: pip install {peer}")
        if changed := non_defaults(options).keys() & {"load_format", "max_model_len"}:
            raise UsageError(f"{flag_name(min(changed))} cannot be combined with --peer here")
    config = decide(options)
    dtype, device = dtype_name(config.ops.dtype), str(config.platform.device)
    options = dataclasses.replace(options, dtype=dtype, device=device)
    texts, rows = mixed_texts(count, options.seed), list[dict[str, Any]]()
    ours = None
    for engine in ("batchgen", *peers):
        runs = [
            run
            for _ in range(repeats)
            for run in in_new_process(engine, measure, engine, options, texts)
        ]
        setting, seconds, vectors = min(runs, key=lambda run: run[1])
        ours = ours or (seconds, vectors)
        version = __version__ if engine == "batchgen" else importlib.metadata.version(engine)
        rows.append(
            {
                "engine": engine,
                "version": f"{engine} {version}{setting}",
                "seconds": [run[1] for run in runs],
                "texts_per_second": count / seconds,
                "speedup": seconds / ours[0],
                "largest_difference": float(abs(vectors - ours[1]).max()),
            }
        )
    about = {"workload": "embed", "model": options.model, "dtype": dtype, "requests": count}
    return about | {"device": config.platform.name(), "engines": rows}
