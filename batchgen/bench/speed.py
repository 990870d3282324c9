"""Time one workload in batchgen and in its peers."""

import dataclasses
import json
import logging
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from batchgen.bench.engines import Batchgen, BenchmarkEngine
from batchgen.bench.peers import check_peer, start_peer
from batchgen.bench.process import in_new_process
from batchgen.bench.workloads import SCHEMA, SHAPES, WORKLOADS, Item, roofline_seconds
from batchgen.data.errors import BatchgenError
from batchgen.data.options import Options

log = logging.getLogger("batchgen")


class Measurement(NamedTuple):
    version: str
    seconds: list[float]
    linear_error: float | None  # relative L2 against float64, in float32 runs
    attention_error: float | None


def run_bench(
    name: str, options: Options, peers: list[str], repeats: int, limit: int | None, schema: bool
) -> dict[str, Any]:
    """`options.model` may be one of `SHAPES`. The report is what `--json` prints."""
    workload, model = WORKLOADS[name], options.model
    items = workload.items()[:limit]
    if schema:
        form = {"json": SCHEMA}
        items = [item.with_params(structured_outputs=form, ignore_eos=False) for item in items]
    for peer in peers:
        check_peer(peer, items)

    with tempfile.TemporaryDirectory() as folder:
        if model in SHAPES:
            Path(folder, "config.json").write_text(json.dumps(SHAPES[model]))
            options = dataclasses.replace(options, model=folder, load_format="dummy")
        log.info("Running %s in batchgen", name)
        [(ours, options, device)] = in_new_process("batchgen", _ours, options, items, repeats)
        found = {"batchgen": ours}
        for peer in peers:
            log.info("Running %s in %s", name, peer)
            [found[peer]] = in_new_process(f"--peer {peer}", _peer, peer, options, items, repeats)

    made = sum(item.output_tokens for item in items)
    modelled = model == workload.model and model in SHAPES and limit is None
    on_h100 = "H100 80GB HBM3" in device
    floor = roofline_seconds(workload, items, options.dtype) if modelled and on_h100 else None

    def row(engine: str, found: Measurement) -> dict[str, Any]:
        best = min(found.seconds)
        return {"engine": engine, **found._asdict()} | {
            "output_tokens_per_second": made / best,
            "speedup": best / min(ours.seconds),
            "roofline_share": floor and floor / best,
        }

    return {
        "format_version": 1,
        "workload": name,
        "model": model,
        "schema": schema,
        "dtype": options.dtype,
        "device": device,
        "torch": torch.__version__,
        "requests": len(items),
        "prompt_tokens": sum(len(item.prompt["prompt_token_ids"]) for item in items),
        "output_tokens": made,
        "engines": [row(*pair) for pair in found.items()],
    }


def _ours(
    options: Options, items: list[Item], repeats: int
) -> Iterator[tuple[Measurement, Options, str]]:
    engine = Batchgen(options)
    used = dataclasses.replace(options, dtype=engine.dtype, device=str(engine.device))
    yield _measure(engine, items, engine.dtype, repeats), used, engine.device_name


def _peer(peer: str, options: Options, items: list[Item], repeats: int) -> Iterator[Measurement]:
    yield _measure(start_peer(peer, options, items), items, options.dtype, repeats)


def _measure(engine: BenchmarkEngine, items: list[Item], dtype: str, repeats: int) -> Measurement:
    # The warm-up has every prompt, and passes through every batch size as its outputs end.
    engine.prepare([item.with_params(max_tokens=2 + i % 32) for i, item in enumerate(items)])()
    seconds = []
    for _ in range(repeats):
        generate, began = engine.prepare(items), time.perf_counter()
        made = [answer and len(answer.outputs[0]) for answer in generate()]
        seconds.append(time.perf_counter() - began)
        if made != [item.output_tokens for item in items]:
            raise BatchgenError(f"{engine.version} did not make the tokens that were asked for")
    errors = engine.kernel_errors() if dtype == "float32" else (None, None)
    return Measurement(engine.version, seconds, *errors)
