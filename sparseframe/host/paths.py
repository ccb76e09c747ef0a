"""Checks the names of files that another file lists."""

import re
from pathlib import Path


def stays_inside(folder: Path, name: str) -> bool:
    """The file itself may be a link, as in the cache of the Hugging Face hub, but no folder on the way to it."""
    parts = name.split("/")
    if len(name) > 1024 or re.search(r"[\\:\0\ud800-\udfff]", name) or any(part in ("", ".", "..") for part in parts):
        return False
    return not any(folder.joinpath(*parts[:k]).is_symlink() for k in range(1, len(parts)))
