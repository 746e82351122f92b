"""What a data file's name says of its format."""

from pathlib import PurePosixPath

from halfbyte._text.files import COMPRESSED_ENDINGS

FORMATS = (".parquet", ".arrow", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")
"""In order of preference."""


def format_of(name: str) -> str | None:
    """The entry of FORMATS that a file's name ends with."""
    return next((ending for ending in FORMATS if _uncompressed(name).lower().endswith(ending)), None)


def stem_of(name: str) -> str:
    """A file's name without its folder, format and compression."""
    return PurePosixPath(_uncompressed(name)).stem


def _uncompressed(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(COMPRESSED_ENDINGS) else name
