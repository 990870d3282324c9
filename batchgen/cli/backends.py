"""`batchgen backends`."""

from typing import Annotated, Any

from batchgen.cli.command import flag, flags_of, with_flags
from batchgen.cli.display import displayed, reported
from batchgen.cli.flags import options_from
from batchgen.protocol.options import BACKENDS, Options


@with_flags(flags_of(Options, "revision", "dtype", "device", "attention_backend", "deterministic"))
def backends(
    model: Annotated[
        str | None, flag("Check against this model's head size and features.", metavar="NAME")
    ] = None,
    **values: Any,
) -> None:
    """List each attention backend as usable here or not, and why."""
    with reported(), displayed():
        options = options_from(model=model or "", **values)

        import torch

        from batchgen.attention import selector
        from batchgen.attention.backend import Heads
        from batchgen.attention.probe import backend_plugins, probe_backends
        from batchgen.engine.config import dtype_for, encoder_backend
        from batchgen.models.loader.files import ModelFiles
        from batchgen.models.pooling.config import read_any_config
        from batchgen.platforms.registry import platform_for, platform_plugins

        platform = platform_for(options.device)
        shapes, features, stored = [Heads(8, 8, 128)], frozenset[str](), torch.bfloat16
        if model:
            model_config = read_any_config(ModelFiles(model, options.revision), options)
            if model_config.is_encoder:
                only = encoder_backend(options.attention_backend or "auto", platform)
                print(f"An encoder has only one backend on {platform.describe()}.")
                print(f"Chosen: {only} (bidirectional)")
                return
            shapes, features = model_config.head_shapes, model_config.features
            stored = model_config.stored_dtype
        compute = dtype_for(options.dtype, stored, platform)
        plugins = backend_plugins()
        names = list(dict.fromkeys([*BACKENDS, *platform.backends, *plugins]))
        here = probe_backends(
            platform, compute, shapes, features, options.deterministic, plugins, names
        )

        needs = ", ".join([here.dtype, f"head size {here.head_size}", *sorted(features)])
        print(f"For {needs} on {platform.describe()}:")
        width = 1 + max(map(len, names))
        for name in names:
            obstacle = selector.obstacle(name, here)
            usable = "usable" if name in platform.backends else "usable on request"
            origin = f" (from {plugins[name].package})" if name in plugins else ""
            if name == "flash" and not obstacle:
                origin = f" (from {here.flash.package})"
            print(f"  {name:{width}}", (f"not usable: {obstacle}" if obstacle else usable) + origin)
        for name, plugin in platform_plugins().items():
            present = "present" if plugin.loaded and plugin.loaded.is_present() else "not present"
            state = f"broken: {plugin.fault}" if plugin.fault else present
            print(f"Plugin device {name}: {state} (from {plugin.package})")
        choice = selector.choose(options.attention_backend, here)
        print(f"Chosen: {choice.backend} ({choice.reason})")
