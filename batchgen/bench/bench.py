"""Run one workload in batchgen and in its peers."""

import dataclasses
import json
import logging
import tempfile
from pathlib import Path
from typing import Any

import torch

from batchgen.bench import peers
from batchgen.bench.contender import Measurement, measure
from batchgen.bench.ours import Batchgen
from batchgen.bench.roofline import roofline_seconds
from batchgen.bench.workloads import SHAPES, WORKLOADS
from batchgen.data.options import Options
from batchgen.engine.setup import decide
from batchgen.platforms.base import dtype_name

log = logging.getLogger("batchgen")


def run_bench(
    name: str,
    options: Options,
    peer_names: list[str],
    repeats: int,
    limit: int | None,
    schema: bool,
) -> dict[str, Any]:
    """`options.model` may be one of `SHAPES`. The report is what `--json` prints."""
    workload, model = WORKLOADS[name], options.model
    items = workload.items()[:limit]
    for peer in peer_names:
        peers.require_installed(peer)

    with tempfile.TemporaryDirectory() as folder:
        if model in SHAPES:
            shape = Path(folder, model)
            shape.mkdir()
            (shape / "config.json").write_text(json.dumps(SHAPES[model]))
            options = dataclasses.replace(options, model=str(shape), load_format="dummy")
        setup = decide(options)
        dtype, platform = dtype_name(setup.ops.dtype), setup.platform
        theirs = {}
        for peer in peer_names:  # first, while the device's memory is free
            log.info("Running %s in %s", name, peer)
            dummy, device = options.load_format == "dummy", str(platform.device)
            entry = peers.Entry(peer, options.model, dummy, dtype, device, repeats, items)
            theirs[peer] = peers.measure_peer(entry)
        log.info("Running %s in batchgen", name)
        ours = measure(Batchgen(options, schema), items, dtype, repeats)

    made = sum(item.output_tokens for item in items)
    modelled = model == workload.model and model in SHAPES and limit is None
    on_h100 = "H100 80GB HBM3" in platform.describe()
    floor = roofline_seconds(workload, items, dtype) if modelled and on_h100 else None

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
        "dtype": dtype,
        "device": platform.describe(),
        "torch": torch.__version__,
        "requests": len(items),
        "prompt_tokens": sum(len(item.prompt) for item in items),
        "output_tokens": made,
        "engines": [row(engine, found) for engine, found in ({"batchgen": ours} | theirs).items()],
    }
