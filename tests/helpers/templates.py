"""Real chat templates, from the `trl` package's files. Importing it would take seconds."""

import importlib.util
from pathlib import Path

_FOLDER = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
TEMPLATES = {
    path.stem: path.read_text(encoding="utf-8")
    for path in sorted(_FOLDER.glob("*.jinja"))
    if not path.stem.endswith("_training")
}
