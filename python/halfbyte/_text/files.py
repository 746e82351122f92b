"""Reads text files however an editor or a spreadsheet saved them."""

import gzip
import json
import os
import zlib
from pathlib import Path
from typing import Any

from halfbyte._errors import InputError


def read_text(path: str | os.PathLike[str]) -> str:
    """A UTF-8, UTF-16 or UTF-32 file, gzipped or not, with no byte-order mark and with "\\n" line ends."""
    try:
        data = Path(path).read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file ({error}); copy or download it again") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from None
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise InputError(
            f"{path} line {line}: byte 0x{error.object[error.start]:02X} is not {error.encoding.upper()} "
            "text; save the file as UTF-8"
        ) from None
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_json_object(path: Path) -> dict[str, Any]:
    """A JSON file that holds one object."""
    text = read_text(path)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}); mend it or download it again") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold one JSON object; mend it or download it again")
    return value
