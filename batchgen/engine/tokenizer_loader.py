"""Finds and loads a model's tokenizer."""

import json
from pathlib import Path
from typing import Any

from batchgen.engine.config import EngineConfig
from batchgen.frontend.prompts.chat import read_chat_template
from batchgen.frontend.tokenizer import Tokenizer
from batchgen.models.loader.files import ModelFiles, read_json
from batchgen.models.transformers_private import private
from batchgen.protocol.errors import BatchgenError, brief

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")


def load_tokenizer(config: EngineConfig) -> Tokenizer | None:
    options = config.options
    template = read_chat_template(options.chat_template) if options.chat_template else None
    files = config.tokenizer_files
    has_usual_files = any(map(files.find, _TOKENIZER_FILES))
    if not has_usual_files and (tekken := files.find("tekken.json")):
        any(map(files.find, ("chat_template.jinja", "chat_template.json")))  # It is read beside it.
        inner = load_tekken(files.name, tekken)
    elif options.tokenizer or has_usual_files:
        inner = load_pretrained(files.name, files.commit(), options.trust_remote_code)
    elif options.load_format == "dummy":
        return None
    else:
        raise BatchgenError(f"{options.model} has no tokenizer files: name others with --tokenizer")

    def processor_template() -> str | None:
        """transformers' processors read this file, and its tokenizers do not."""
        is_superseded = files.glance("chat_template.jinja")  # Few models have both.
        path = (files.glance if is_superseded else files.find)("chat_template.json")
        try:
            return str(json.loads(path.read_bytes())["chat_template"]) if path else None
        except (ValueError, KeyError, TypeError):
            raise BatchgenError(f"{path} has no chat template: give --chat-template") from None

    variables = options.chat_template_kwargs
    has_unrun_code = not (options.trust_remote_code or inner.chat_template) and _has_code(files)
    return Tokenizer(
        inner, template, variables, options.defaults, processor_template, has_unrun_code
    )


def _has_code(files: ModelFiles) -> bool:
    """Without --trust-remote-code, transformers puts a class of its own in that code's place."""
    path = files.glance("tokenizer_config.json")
    classes = read_json(path).get("auto_map") if path else None
    return bool(classes.get("AutoTokenizer") if isinstance(classes, dict) else classes)


def load_pretrained(name: str, revision: str | None, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer  # This takes seconds, and token ids do without it.

    try:
        # Mistral's own format would be chosen whenever mistral-common happens to be installed.
        inner = AutoTokenizer.from_pretrained(
            name, revision=revision, trust_remote_code=trust_remote_code, mistral_format=False
        )
    except Exception as error:  # transformers passes on the errors of many libraries.
        raise BatchgenError(f"cannot load the tokenizer of {name}: {brief(error)}") from None
    if len(inner) <= len(inner.added_tokens_decoder) + 1:  # transformers makes up an empty one.
        raise BatchgenError(f"{name} has no tokenizer files: name others with --tokenizer")
    return inner


def load_tekken(name: str, path: Path) -> Any:
    """Mistral's own format. `AutoTokenizer` would read it too, but with no BOS and no EOS.

    The chat template is the one beside `path`, or else mistral-common's if that is installed.
    """
    convert = private("convert_tekken")
    try:
        inner = convert(str(path))
    except ImportError:
        raise BatchgenError(
            f"tekken.json of {name} does not list its special tokens: "
            "pip install 'batchgen[mistral]', or name another tokenizer with --tokenizer"
        ) from None
    except Exception as error:  # It takes the file's structure on trust.
        raise BatchgenError(f"cannot load tekken.json of {name}: {brief(error)}") from None
    inner.add_bos_token = True
    return inner
