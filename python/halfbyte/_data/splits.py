"""Chooses a split's files in a folder or a hub dataset, as `datasets` would, and refuses what is in doubt."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

from halfbyte._data.formats import FORMATS, format_of, stem_of
from halfbyte._data.notes import listed
from halfbyte._data.settings import DataSettings
from halfbyte._errors import InputError

ALL = "all"

# The words of `datasets`, and some more by which people mark what is held out.
_KEYWORDS = {
    "train": "train|training|trn",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|tst|eval|evaluation|held[-_ ]?out|hold[-_ ]?out",
}
_WORDS = {
    split: re.compile(rf"(?<![a-z])(?:{words})(?:s|set|data)?(?![a-z])", re.IGNORECASE)
    for split, words in _KEYWORDS.items()
}
_SHARD = re.compile(r"(.+)-\d{5}-of-(\d{5}).*")
_METADATA = ("config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")

Splits = dict[str, list[str]]


def split_called(name: object) -> str | None:
    """The usual split of which `name` is a spelling, such as "validation" for "dev"."""
    return next((split for split, words in _WORDS.items() if words.fullmatch(str(name))), None)


def splits_of(path: str) -> set[str]:
    """The usual splits that a path names. A part that is nothing but a split's name outranks the others."""
    parts = [*PurePosixPath(path).parent.parts, stem_of(path)]
    exact = {split for part in parts if (split := split_called(re.sub(r"(-of-|[\W\d_])+$", "", part)))}
    parts += [re.sub(r"(?<=[a-z])(?=[A-Z])", "_", part) for part in parts]  # As in "mathTest".
    return exact or {split for split, words in _WORDS.items() if any(map(words.search, parts))}


def choose_files(
    name: str, files: Iterable[str], read: Callable[[str], str], settings: DataSettings
) -> tuple[list[str], list[str]]:
    """The files to read, and notes on the others. `files` are paths within `name`, which `read` opens."""
    files = sorted(file for file in files if not re.search(r"(^|/)(\.|__[^/]*/)", file))
    data = [file for file in files if format_of(file) and PurePosixPath(file).name not in _METADATA]
    if not data:
        raise InputError(f"{name} holds no data files; their names must end in one of {', '.join(FORMATS)}")
    splits = _by_card(name, read("README.md"), data, settings) if "README.md" in files else None
    if splits is None:
        files, data = (_in_subset(name, some, settings.subset) for some in (files, data))
        if saved := _saved_to_disk(name, files, read):
            # A lone `Dataset` has no splits, so it is whichever one is asked for.
            return _pick(name, saved if "" not in saved else {settings.split: saved[""]}, settings.split), []
        splits = _by_names(name, data, settings.split)
        chosen = _pick(name, splits, settings.split)
        _refuse_doubts(name, chosen, settings.split)
        known = {file for some in splits.values() for file in some}
        unread = [file for file in data if file not in known]
        unread += [f for f in files if f not in data and split_called(stem_of(f)) == settings.split]
    else:
        chosen, unread = _pick(name, splits, settings.split), []
    kept = _without_copies(chosen)
    unread += [file for file in chosen if file not in kept]
    return kept, [*([f"{name}: not read: {listed(unread)}"] if unread else []), *_missing_shards(name, kept)]


def _pick(name: str, splits: Splits, wanted: str) -> list[str]:
    if wanted == ALL and ALL not in splits:
        return list(dict.fromkeys(file for files in splits.values() for file in files))
    near = [split for split in splits if wanted in splits_of(split) or _has_word(split, wanted)]
    if wanted in splits or len(near) == 1:
        return splits[wanted if wanted in splits else near[0]]
    problem = f'several splits like "{wanted}"' if near else f'no "{wanted}" split'
    raise InputError(
        f"{name} has {problem}; set data.split to one of {near or list(splits)}, or name the file"
    )


def _by_card(name: str, card: str, files: Sequence[str], settings: DataSettings) -> Splits | None:
    """The splits that the "configs" of a dataset's card declare, if it has the subset that is asked for."""
    import yaml

    header = re.match(r"\s*---\n(.*?)\n---", card, re.DOTALL)
    if not header or not re.search(r"^configs\s*:", header[1], re.MULTILINE):
        return None
    try:
        configs = {str(config["config_name"]): config for config in yaml.safe_load(header[1])["configs"]}
        subsets = {key: found for key, c in configs.items() if (found := _declared(name, c, files, settings))}
    except (yaml.YAMLError, AttributeError, KeyError, TypeError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(
            f'{name}: cannot read "configs" in README.md ({cause}); mend it, or name the file'
        ) from None
    if settings.subset or len(subsets) <= 1:
        return subsets.get(settings.subset or next(iter(subsets), ""))
    if default := next((key for key in subsets if key == "default" or configs[key].get("default")), None):
        return subsets[default]
    raise InputError(f"{name} has several subsets; set data.subset to one of {list(subsets)}")


def _declared(name: str, config: Mapping[str, Any], files: Sequence[str], settings: DataSettings) -> Splits:
    from fsspec.utils import glob_translate

    folder = PurePosixPath(config.get("data_dir") or "")
    entries = config.get("data_files")
    if not entries:
        inside = [file for file in files if PurePosixPath(file).is_relative_to(folder)]
        return _by_names(name, inside, settings.split) if inside else {}
    if isinstance(entries, list) and isinstance(entries[0], Mapping):
        entries = {entry["split"]: entry["path"] for entry in entries}
    splits = {}
    for split, patterns in (entries if isinstance(entries, Mapping) else {"train": entries}).items():
        patterns = [
            glob_translate(str(folder / p)) for p in ([patterns] if isinstance(patterns, str) else patterns)
        ]
        splits[str(split)] = list(dict.fromkeys(f for p in patterns for f in files if re.match(p, f)))
    return {split: found for split, found in splits.items() if found}


def _in_subset(name: str, files: list[str], subset: str) -> list[str]:
    inside = [file for file in files if PurePosixPath(file).is_relative_to(subset)]
    if not inside:
        subsets = sorted({_subset_of(file) for file in files if format_of(file)})
        raise InputError(f'{name} has no subset "{subset}"; set data.subset to one of {subsets}')
    return inside


def _saved_to_disk(name: str, files: Sequence[str], read: Callable[[str], str]) -> Splits:
    """What `save_to_disk` wrote, by split. Its folders may also hold the caches of `map`, as Arrow files."""
    with_arrow = {PurePosixPath(file).parent for file in files if file.endswith(".arrow")}
    folders = sorted(folder for folder in with_arrow if str(folder / "state.json") in files)
    splits = {}
    for folder in folders:
        try:
            entries = json.loads(read(str(folder / "state.json")))["_data_files"]
            shards = [str(folder / entry["filename"]) for entry in entries]
        except (ValueError, KeyError, TypeError):
            raise InputError(
                f"{name}: {folder / 'state.json'} lists no files; save the dataset again"
            ) from None
        is_alone = len(folders) == 1 and str(folder.parent / "dataset_dict.json") not in files
        splits["" if is_alone and not splits_of(folder.name) else folder.name] = shards
    if len(splits) < len(folders):
        subsets = sorted({str(folder.parent) for folder in folders})
        raise InputError(f"{name} has several subsets; set data.subset to one of {subsets}")
    return splits


def _by_names(name: str, files: Sequence[str], wanted: str) -> Splits:
    splits: Splits = {}
    for file in files:  # As `push_to_hub` writes them: data/SPLIT-00000-of-00002.parquet.
        if file.startswith("data/") and (shard := _SHARD.fullmatch(file.removeprefix("data/"))):
            splits.setdefault(shard[1], []).append(file)
    if splits and not any("/" in split for split in splits):
        return splits
    splits = {split: found for split in _WORDS if (found := [f for f in files if split in splits_of(f)])}
    if wanted not in (*_WORDS, ALL) and (found := [file for file in files if _has_word(file, wanted)]):
        splits[wanted] = found
    return splits or {"train": list(files)}


def _refuse_doubts(name: str, files: Sequence[str], wanted: str) -> None:
    """`datasets` would join these files, though their names say that they do not belong together."""
    subsets = sorted({_subset_of(file) for file in files})
    if len(subsets) > 1:
        raise InputError(f"{name} has several subsets; set data.subset to one of {subsets}")
    if wanted not in _WORDS:
        return
    if mixed := [file for file in files if len(splits_of(file)) > 1]:
        raise InputError(
            f"{name}: the name {mixed[0]} fits the splits {listed(sorted(splits_of(mixed[0])))}; "
            "rename it, or name the files to read"
        )
    # train_sft and train_gen are two splits, whereas train_part1 and train_part2 are one.
    kinds = {re.sub(r"[-._ ][a-z]$|[-._ ]*\d.*", "", stem_of(file)) for file in files}
    variants = sorted(kind for kind in kinds if _WORDS[wanted].match(kind) and not split_called(kind))
    if variants and len(kinds) > 1:
        raise InputError(
            f'{name} has several splits like "{wanted}"; set data.split to one of {variants}, '
            "or name the files to read"
        )


def _subset_of(file: str) -> str:
    """The folders above those that name a split."""
    parts = PurePosixPath(file).parent.parts
    depth = next((index for index, part in enumerate(parts) if split_called(part)), len(parts))
    return str(PurePosixPath(*parts[:depth]))


def _has_word(text: str, word: str) -> bool:
    return re.search(rf"(?<![a-z]){re.escape(word)}(?![a-z])", text, re.IGNORECASE) is not None


def _without_copies(files: Sequence[str]) -> list[str]:
    """The same rows are often published in several formats, under one name."""
    best: dict[tuple[PurePosixPath, str], str] = {}
    for file in sorted(files, key=lambda file: FORMATS.index(format_of(file) or "")):
        best.setdefault((PurePosixPath(file).parent, stem_of(file)), file)
    kept = set(best.values())
    return [file for file in files if file in kept]


def _missing_shards(name: str, files: Sequence[str]) -> list[str]:
    shards = [shard for file in files if (shard := _SHARD.fullmatch(file))]
    if shards and len(shards) < (total := int(shards[0][2])):
        return [f"{name}: only {len(shards)} of the split's {total} shards are there"]
    return []
