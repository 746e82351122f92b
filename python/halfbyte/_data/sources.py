"""Finds what `data.source` names: files, folders, globs, hub datasets, generated tasks or rows in memory."""

import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from halfbyte._data import gym
from halfbyte._data.formats import format_of
from halfbyte._data.notes import listed
from halfbyte._data.readers import read_table
from halfbyte._data.settings import DataSettings
from halfbyte._data.splits import choose_files, splits_of
from halfbyte._data.table import Table, numbered
from halfbyte._errors import InputError
from halfbyte._hub import HubDataset, looks_like_hub_id
from halfbyte._records import is_record
from halfbyte._text import read_text

_DATASET_ID = re.compile(r"(?=[\d_.-]*[a-zA-Z])[\w.-]{2,96}/[\w.-]{2,96}(@[\w./-]+)?", re.ASCII)

_Choose = Callable[[str, Iterable[str], Callable[[str], str], DataSettings], tuple[list[str], list[str]]]


def tables(
    settings: DataSettings,
    notes: list[str],
    choose: _Choose = choose_files,
    read: Callable[[Path, str, DataSettings], Table] = read_table,
) -> Iterator[Table]:
    """Tables may differ in their columns. What a user should know of the choice of files joins `notes`."""
    items, is_columnar = _items(settings)
    if items in ([], [""]):
        raise InputError("no data was given; set --data or data.source to a file, a glob or a hub dataset")
    if not isinstance(settings.source, str) and not are_names(items):
        yield Table("the data", numbered(items, ""), is_columnar)
        return
    for item in items:
        if not isinstance(item, str | os.PathLike):
            raise InputError("data.source mixes files with rows; give only files or only rows")
        name = os.path.expanduser(item)
        if name.startswith(gym.PREFIX):
            yield Table(name, gym.generate(name, settings.task_args))
        else:
            for shown, path in _files(name, settings, notes, choose):
                yield read(path, shown, settings)


def _items(settings: DataSettings) -> tuple[list[Any], bool]:
    """The names or the rows that were given, and whether they come from a table of columns."""
    source: Any = settings.source
    if isinstance(source, str | os.PathLike):
        return [source], False
    if isinstance(source, Mapping):  # Such as a DatasetDict.
        if settings.split not in source:
            raise InputError(f"the data has the keys {list(source)}; set data.split to one, or give a list")
        source = source[settings.split]
    is_dataset = hasattr(source, "with_format")
    if is_dataset and getattr(source, "format", {}).get("type", "") is None:  # One with no transform.
        source = source.with_format("arrow", source.format["columns"])[:]
    if hasattr(source, "to_arrow"):  # Polars.
        source = source.to_arrow()
    if hasattr(source, "to_batches"):
        from halfbyte._data.arrow import rows_of

        return rows_of(source.to_batches()), True
    if hasattr(source, "to_pylist"):
        return list(source.to_pylist()), True
    if hasattr(source, "itertuples"):  # pandas. By way of text, a float32's 0.1 stays 0.1.
        narrow = [column for column, kind in source.dtypes.items() if kind == "float32"]
        frame = source.astype(dict.fromkeys(narrow, str)).astype(dict.fromkeys(narrow, float))
        return list(frame.astype(object).where(frame.notna(), None).to_dict("records")), True
    if not isinstance(source, Iterable):
        raise InputError(f"data.source is {source!r}; give a path, a hub id or a list")
    return list(source), is_dataset


def are_names(items: list[Any]) -> bool:
    """Whether a list names sources. Its strings might also be prompts, like "12/4" or "Parse a.json"."""

    def is_surely_a_name(item: Any) -> bool:
        if not isinstance(item, str):
            return isinstance(item, os.PathLike)
        return item.startswith(gym.PREFIX) or bool(format_of(item) and not re.search(r"\s", item))

    def may_be_a_name(item: Any) -> bool:
        return isinstance(item, str) and bool(_DATASET_ID.fullmatch(item) or os.path.exists(item))

    return any(map(is_surely_a_name, items)) or all(map(may_be_a_name, items))


def _files(name: str, settings: DataSettings, notes: list[str], choose: _Choose) -> list[tuple[str, Path]]:
    """Each file's name for messages, and its path."""
    if os.path.isdir(name):
        inside = [f for f in glob.glob("**", root_dir=name, recursive=True) if not Path(name, f).is_dir()]
        inside = _without_outputs(name, inside, notes)
        files, remarks = choose(name, inside, lambda file: read_text(Path(name, file)), settings)
        notes += remarks
        return [(os.path.join(name, file), Path(name, file)) for file in files]
    if os.path.exists(name):
        return [(name, Path(name))]
    if matches := sorted(filter(os.path.isfile, glob.glob(name, recursive=True))):
        notes += _mixed_splits(name, matches)
        return [(match, Path(match)) for match in matches]
    if format_of(name) or "/" not in name or not looks_like_hub_id(name):
        raise InputError(f"{name}: no such file; check the path, which is taken from {Path.cwd()}")
    dataset = HubDataset(name, settings.revision)
    files, remarks = choose(name, dataset.files, lambda file: read_text(dataset.fetch(file)), settings)
    notes += remarks
    return [(f"{name}/{file}", dataset.fetch(file)) for file in files]


def _without_outputs(folder: str, files: list[str], notes: list[str]) -> list[str]:
    """A run may lie in its data's folder. Its logs and models are not data, unless there is nothing else."""
    models = {os.path.dirname(file) for file in files if os.path.basename(file) == "halfbyte.json"} - {""}
    data = [file for file in files if format_of(file)]
    outputs = {file for file in data if os.path.dirname(file) in models or is_record(Path(folder, file))}
    if len(outputs) in (0, len(data)):
        return files
    notes.append(f"{folder}: not read, since Halfbyte wrote them: {listed(sorted(outputs), 3)}")
    return [file for file in files if file not in outputs]


def _mixed_splits(pattern: str, matches: list[str]) -> list[str]:
    folder = os.path.commonpath(matches)
    splits = {match: splits_of(os.path.relpath(match, folder)) for match in matches}
    held_out = [match for match in matches if splits[match] - {"train"}]
    if not held_out or len(held_out) == len(matches):
        return []
    return [f"{pattern} also matches {listed(held_out)}, which seems held out; narrow it, or give the folder"]
