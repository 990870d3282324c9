"""Every member of transformers that batchgen uses and transformers does not promise to keep.

Each is looked up when it is needed, so a release that drops one ends only the jobs that need it,
with a message that says so.
"""

import contextlib
import importlib
import pkgutil
import sys
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from types import ModuleType
from typing import Any

from batchgen.protocol.errors import BatchgenError

MEMBERS = {
    "render_jinja_template": "transformers.utils.chat_template_utils:render_jinja_template",
    "compile_jinja_template": "transformers.utils.chat_template_utils:_compile_jinja_template",
    "load_state_dict": "transformers.modeling_utils:load_state_dict",
    "convert_tekken": "transformers.integrations.mistral:convert_tekken_tokenizer",
    "relative_imports": "transformers.dynamic_module_utils:get_relative_import_files",
    # These three are class methods. Call them with `call_private`.
    "from_config": "transformers:PreTrainedModel._from_config",
    "can_set_attention": "transformers:PreTrainedModel._can_set_attn_implementation",
    "can_set_experts": "transformers:PreTrainedModel._can_set_experts_implementation",
    "attention_implementation": "transformers:PreTrainedConfig._attn_implementation",
}
_ACTIVATIONS = "transformers.activations"


def private(name: str) -> Any:
    try:
        return pkgutil.resolve_name(MEMBERS[name])
    except (ImportError, AttributeError):
        raise BatchgenError(
            f"transformers {version('transformers')} has no {MEMBERS[name]}, which this job needs: "
            "upgrade batchgen, or install an earlier transformers"
        ) from None


def call_private(model_class: Any, name: str, *arguments: Any, **options: Any) -> Any:
    """Call a class method of `PreTrainedModel`, as `model_class` has it."""
    return getattr(model_class, private(name).__name__)(*arguments, **options)


class _LazyActivations(Mapping[str, Any]):
    """transformers' table of activations, imported when it is first read."""

    def _table(self) -> Mapping[str, Any]:
        table: Mapping[str, Any] = importlib.import_module(_ACTIVATIONS).ACT2FN
        return table

    def __getitem__(self, name: str) -> Any:
        return self._table()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._table())

    def __len__(self) -> int:
        return len(self._table())


def import_config_validators() -> None:
    """Import what config classes check their fields with, without transformers' modelling code.

    The validators import the table of activations, and so SymPy and torch.distributed. That takes
    a second, and few configs read the table. If they need more of its module, this does nothing.
    """
    if _ACTIVATIONS in sys.modules:
        return
    stand_in = sys.modules[_ACTIVATIONS] = ModuleType(_ACTIVATIONS)
    vars(stand_in)["ACT2FN"] = _LazyActivations()
    try:
        with contextlib.suppress(ImportError):
            importlib.import_module("transformers.utils.type_validators")
    finally:
        del sys.modules[_ACTIVATIONS]


def swap_attention(config: Any, implementation: str) -> str:
    """Set a model's attention implementation, and return the one that it had."""
    private("attention_implementation")
    before: str = config._attn_implementation
    config._attn_implementation = implementation
    return before
