"""Saving a file so that a reader, or a crash, never meets half of it."""

import json
import os
from pathlib import Path


def save_json(path: Path, document: object) -> None:
    path = path.resolve()  # a link stays a link
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        draft.write_text(json.dumps(document, indent=1, allow_nan=False) + "\n", encoding="utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
