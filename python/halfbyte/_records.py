"""Writes a run's files so that a kill at any moment leaves them readable."""

import errno
import json
import math
import os
import re
import shutil
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from halfbyte._errors import InputError
from halfbyte._owned import remove_staged, staging_path
from halfbyte._text import read_json_object

FORMAT_VERSION = 1
"""Of every file that Python writes into a run's folder."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Rewords the failures of the file system."""
    try:
        yield
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        mend = "free some space on that disk" if is_full else "check the path and its permissions"
        raise InputError(f"{path}: cannot write it: {error.strerror or error}; {mend}") from None


@contextmanager
def staging(target: Path) -> Iterator[Path]:
    """A fresh path to write at and then to rename. Whatever is still there at the end is removed."""
    staged = staging_path(target)
    try:
        with writing(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            yield staged
    finally:
        remove_staged(staged)


def write_atomically(path: Path, text: str) -> None:
    with staging(path) as staged:
        with staged.open("x", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        staged.replace(path)


def with_counts(figures: Mapping[str, float], counts: Container[str]) -> dict[str, Any]:
    """The engine reports every figure as a float. Those among `counts` become integers."""
    return {name: int(v) if name in counts and float(v).is_integer() else v for name, v in figures.items()}


def with_failed_share(row: dict[str, Any], rollouts: int) -> dict[str, Any]:
    """Version 0.1 recorded only the count of a step's failed rewards."""
    failed = row.get("rewards_failed")
    return {"rewards_failed_fraction": failed / rollouts, **row} if isinstance(failed, int) else row


def is_record(path: Path) -> bool:
    """Whether a file starts as `to_json` starts one."""
    try:
        with path.open("rb") as file:
            return re.match(rb'\{\s*"format_version": \d', file.read(64)) is not None
    except OSError:
        return False


def read_record(path: Path) -> dict[str, Any]:
    """Without its version."""
    record = read_json_object(path)
    if (version := record.pop("format_version", None)) != FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}; "
            "upgrade Halfbyte"
        )
    return record


def check_free_space(folder: Path, needed: int, what: str, mend: str) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise InputError(
            f"{folder} has {free / 2**30:.2f} GiB free, and needs {needed / 2**30:.2f} GiB for {what}; {mend}"
        )


def to_json(record: Mapping[str, Any], indent: int | None = None) -> str:
    """Strict JSON, in which a figure that has no finite value is null."""
    return json.dumps({"format_version": FORMAT_VERSION, **_finite(record)}, indent=indent, default=str)


def to_json_lines(records: Iterable[Mapping[str, Any]]) -> str:
    return "".join(to_json(record) + "\n" for record in records)


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


class StepLog:
    """A JSON Lines file whose rows have ascending steps."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def append(self, records: Iterable[Mapping[str, Any]]) -> None:
        with writing(self.path), self.path.open("a", encoding="utf-8") as file:
            file.write(to_json_lines(records))

    def rows(self) -> Iterator[dict[str, Any]]:
        return (row for row, _ in self._read())

    def is_ours(self) -> bool:
        """A kill may have left it empty, or with only the start of a row."""
        start = b'{"format_version": '
        is_stub = self.path.is_file() and self.path.stat().st_size <= len(start)
        return start.startswith(self.path.read_bytes()) if is_stub else is_record(self.path)

    def rewind(self, step: int) -> None:
        """Drops the rows after `step`, and a last line that was cut short."""
        if self.path.exists():
            if self.path.is_symlink() or self.path.stat().st_nlink > 1:  # Its other name must not change.
                with staging(self.path) as staged:
                    shutil.copyfile(self.path, staged).replace(self.path)
            with writing(self.path):
                os.truncate(self.path, sum(size for row, size in self._read() if row["step"] <= step))

    def sync(self) -> None:
        if self.path.exists():
            with writing(self.path), self.path.open("a") as file:
                os.fsync(file.fileno())

    def _read(self) -> Iterator[tuple[dict[str, Any], int]]:
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n"):
                    return
                try:
                    row = json.loads(line)
                    row["step"] = int(row["step"])
                except (ValueError, KeyError, TypeError):
                    raise InputError(f"{self.path} line {number} is damaged; delete that line") from None
                yield row, len(line)
