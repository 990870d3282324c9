"""`batchgen backends`."""

from typing import Annotated

import typer

from batchgen.cli import flags
from batchgen.cli.display import displayed
from batchgen.cli.exits import reported
from batchgen.config import BACKENDS


def backends(
    context: typer.Context,
    model: Annotated[
        str | None, flags.flag("Take the head size and features of this model.", metavar="NAME")
    ] = None,
    revision: flags.Revision = None,
    dtype: flags.Dtype = "auto",
    device: flags.Device = "auto",
    attention_backend: flags.AttentionBackend = None,
    deterministic: flags.Deterministic = False,
) -> None:
    """List each attention backend as usable here or not, and why."""
    with reported(), displayed():
        options = flags.options_from(context.params | {"model": model or ""})

        import torch

        from batchgen.attention import selector
        from batchgen.attention.contract import Heads
        from batchgen.engine import setup
        from batchgen.models.catalog import read_outline
        from batchgen.models.files import ModelFiles
        from batchgen.platforms import platform_for

        platform = platform_for(device)
        heads, features, stored = Heads(8, 8, 128), frozenset[str](), torch.bfloat16
        if model:
            outline = read_outline(ModelFiles(model, revision))
            heads, features, stored = outline.head_shapes[0], outline.features, outline.stored_dtype
        compute = setup.dtype_for(options.dtype, stored, platform)
        here = setup.situation(platform, compute, heads, features, deterministic)
        here = setup.with_flash_tried(here, platform, compute, heads)

        needs = ", ".join([here.dtype, f"head size {heads.size}", *sorted(features)])
        print(f"For {needs} on {platform.describe()}:")
        for backend in BACKENDS:
            obstacle = selector.obstacle(backend, here)
            print(f"  {backend:7}", f"not usable: {obstacle}" if obstacle else "usable")
        choice = selector.choose(options.attention_backend, here)
        print(f"Chosen: {choice.backend} ({choice.reason})")
