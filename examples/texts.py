"""The text that an example trains on."""

import argparse
import unicodedata
from pathlib import Path
from pydoc_data.topics import topics


def read_text(path: Path | None, parser: argparse.ArgumentParser) -> str:
    """The file's, or without one Python's own manual."""
    try:
        text = path.read_text("utf-8-sig") if path else "\n".join(topics.values())
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {path} as UTF-8: {error}")
    if "\0" in text:  # UTF-16 without its mark is also valid UTF-8.
        parser.error(f"cannot read {path} as UTF-8: it has null characters")
    return unicodedata.normalize("NFC", text)
