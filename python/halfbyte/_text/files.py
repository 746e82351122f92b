"""Reads text files however an editor or a spreadsheet saved them."""

import bz2
import gzip
import io
import json
import lzma
import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from halfbyte._errors import InputError


def _open_zstd(file: Any) -> Any:
    import pyarrow

    return io.BufferedReader(pyarrow.CompressedInputStream(file, "zstd"))


# Older code pages can only be guessed at, so a file in one is refused.
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
# Few, so that a header or a first key still shows UTF-16 where the rest has no ASCII.
_HEAD_BYTES = 256

COMPRESSED_ENDINGS = (".gz", ".bz2", ".xz", ".zst", ".zstd")
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": _open_zstd,
}


@contextmanager
def open_text(path: str | os.PathLike[str]) -> Iterator[TextIO]:
    """A UTF-8, UTF-16 or UTF-32 file, compressed or not, with no byte-order mark and with "\\n" line ends."""
    try:
        with _open(path) as text:
            yield text
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path}{_place_of_bad_byte(path)}: byte 0x{error.object[error.start]:02X} is not "
            f"{error.encoding.upper()} text; save the file as UTF-8"
        ) from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"cannot read {path}: {error.strerror}; check the path") from None
        raise InputError(f"{path} is a damaged archive ({error}); copy or download it again") from None


def read_text(path: str | os.PathLike[str]) -> str:
    with open_text(path) as text:
        return text.read().lstrip("\ufeff")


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


def text_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """A model's config.json, with its language model's fields where a multimodal one lacks them."""
    nested = config.get("text_config")
    own = {key: value for key, value in config.items() if value is not None}
    return nested | own if isinstance(nested, dict) else dict(config)


def optional_json_object(path: Path) -> dict[str, Any]:
    return read_json_object(path) if path.is_file() else {}


@contextmanager
def _open(path: str | os.PathLike[str]) -> Iterator[TextIO]:
    import chardet

    with open(path, "rb") as file:
        head = file.peek(8)
        data = next((unpack(file) for mark, unpack in _DECOMPRESSORS.items() if head.startswith(mark)), file)
        found = chardet.detect(
            data.peek(_HEAD_BYTES),
            max_bytes=_HEAD_BYTES,
            include_encodings=_UNICODE,
            no_match_encoding="utf-8",
        )
        with io.TextIOWrapper(data, found["encoding"] or "utf-8") as text:
            yield text


def _place_of_bad_byte(path: str | os.PathLike[str]) -> str:
    """A stream is decoded in chunks, so the line takes a second reading, which a pipe does not allow."""
    try:
        if os.path.isfile(path):
            with _open(path) as text:
                text.read()
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        return f" line {line}"
    except (OSError, EOFError, zlib.error, lzma.LZMAError):
        pass
    return ""
