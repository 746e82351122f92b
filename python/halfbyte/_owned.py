"""Halfbyte deletes or overwrites only what it made. This is how it makes things, and knows them again.

Everything is written under a staging name that nothing else has, and then renamed. A saved folder also gets
a record of its files. What the record lacks, and what has changed since, is someone else's and stays.
"""

import hashlib
import itertools
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from halfbyte._errors import InputError

RECORD = ".halfbyte-files.json"
_RECORD_VERSION = 1

_STAGED = re.compile(r"\.(.+)\.halfbyte-[0-9a-f]{8}\.partial")
# A folder counts as whole by one of these, so they are the first to go and the last to come.
_SEALS = ("manifest.json", "config.json", "adapter_config.json")
_BLOCK_BYTES = 2**16


def staging_path(target: Path) -> Path:
    return target.with_name(f".{target.name[:50]}.halfbyte-{secrets.token_hex(4)}.partial")


def staged_in(folder: Path) -> dict[Path, str]:
    """What interrupted writes have left in a folder, each with the name that it was meant to get."""
    matches = ((path, _STAGED.fullmatch(path.name)) for path in sorted(folder.glob(".*.partial")))
    return {path: match[1] for path, match in matches if match}


def remove_staged(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            path.unlink()


def digest(path: Path, most_bytes: int = 2**20) -> str:
    """Of a file's size and contents. Of a larger file it takes `most_bytes`, in evenly spaced blocks."""
    with path.open("rb") as file:
        size, blocks = os.fstat(file.fileno()).st_size, max(2, most_bytes // _BLOCK_BYTES)
        stride = max(_BLOCK_BYTES, (size - _BLOCK_BYTES) // (blocks - 1))
        result = hashlib.sha256(str(size).encode())
        for start in range(0, size, stride):
            result.update(os.pread(file.fileno(), _BLOCK_BYTES, start))
    return result.hexdigest()[:32]


@dataclass(frozen=True)
class SavedFolder:
    """The place of a checkpoint or a model."""

    path: Path

    unrecorded: Sequence[str] = ()
    """Glob patterns for the files that version 0.1, which kept no record, saved in such a folder."""

    def is_ours(self) -> bool:
        is_unrecorded = bool(self.unrecorded) and (self.path / "halfbyte.json").is_file()
        return (self.path / RECORD).is_file() or is_unrecorded

    def discard(self, *, keep_folder: bool = False) -> None:
        """Deletes our files, and the folder if that empties it. Of a link, only the link goes."""
        if self.path.is_symlink() and not keep_folder:
            self.path.unlink()
            return
        own = self._own_files()
        for name in sorted(own, key=lambda name: (name not in _SEALS, name == "halfbyte.json")):
            (self.path / name).unlink()
        (self.path / RECORD).unlink(missing_ok=True)
        inner = {parent for name in own for parent in Path(name).parents[:-1]}
        for folder in sorted(inner if keep_folder else {Path(), *inner}, reverse=True):
            with suppress(OSError):
                (self.path / folder).rmdir()

    def add(self, staged: Path) -> Path:
        """Gives a staged folder this name or, if it is taken, the first that is free of NAME-2, NAME-3..."""
        _write_record(staged)
        target = next(path for path in self._names() if not os.path.lexists(path))
        staged.rename(target)
        return target

    def replace(self, staged: Path) -> Path:
        """Like `add`, but takes the place of a folder of ours, unless another's file there is in the way."""
        names = _files_in(staged)
        for path in self._names():
            place = SavedFolder(path, self.unrecorded)
            if place.is_ours() and (path.is_symlink() or place._has_room_for(names)):
                place.discard()
            elif os.path.lexists(path) and not place._is_vacant(names):
                continue
            if not path.exists():
                return place.add(staged)
            place.fill(staged)
            return path
        raise AssertionError("the names never end")

    def fill(self, staged: Path) -> None:
        """Moves a staged folder's files in, beside whatever else is here."""
        names = _write_record(staged)
        for name in [RECORD, *sorted(names, key=lambda name: name in _SEALS)]:
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (staged / name).rename(self.path / name)
        remove_staged(staged)

    def _names(self) -> Iterator[Path]:
        yield self.path
        yield from (self.path.with_name(f"{self.path.name}-{number}") for number in itertools.count(2))

    def _is_vacant(self, names: Sequence[str]) -> bool:
        """Whether it is a real folder that holds no model, and nothing by these names."""
        is_folder = self.path.is_dir() and not self.path.is_symlink()
        return is_folder and not self.is_ours() and self._has_room_for([*names, *_SEALS])

    def _has_room_for(self, names: Sequence[str]) -> bool:
        own = set(self._own_files())
        paths = [self.path / name for name in names if name not in own]
        # Weights under another name would be loaded in place of ours, or along with them.
        paths += [path for path in self.path.glob("model*.safetensors*") if path.name not in own]
        return not any(os.path.lexists(path) or not self._is_inside(path) for path in paths)

    def _is_inside(self, path: Path) -> bool:
        return path.resolve() == self.path.resolve() / path.relative_to(self.path)

    def _own_files(self) -> list[str]:
        record = self.path / RECORD
        if record.is_file():
            recorded = _read_record(record)
        else:
            paths = (
                [path for pattern in self.unrecorded for path in self.path.glob(pattern)]
                if self.is_ours()
                else []
            )
            recorded = {path.relative_to(self.path).as_posix(): "" for path in paths}
        return [
            name
            for name, expected in recorded.items()
            if (path := self.path / name).is_file() and self._is_inside(path)
            if not expected or digest(path) == expected
        ]


def _files_in(folder: Path) -> list[str]:
    paths = sorted(path for path in folder.rglob("*") if path.is_file() and path.name != RECORD)
    return [path.relative_to(folder).as_posix() for path in paths]


def _write_record(staged: Path) -> list[str]:
    files = {name: digest(staged / name) for name in _files_in(staged)}
    with (staged / RECORD).open("w") as file:
        json.dump({"format_version": _RECORD_VERSION, "files": files}, file, indent=1)
        file.flush()
        os.fsync(file.fileno())
    return list(files)


def _read_record(path: Path) -> dict[str, str]:
    """A damaged record names no file, so that none is deleted."""
    try:
        record = json.loads(path.read_bytes())
        version, files = int(record["format_version"]), record["files"]
        recorded = {name: str(value) for name, value in files.items() if not os.path.isabs(name)}
    except (ValueError, KeyError, TypeError, AttributeError):
        return {}
    if version > _RECORD_VERSION:
        raise InputError(f"{path} has format version {version}, which is too new; upgrade Halfbyte")
    return recorded
