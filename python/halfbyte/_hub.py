"""Finds models and datasets by path or on the Hugging Face Hub, whose cache serves when it is down."""

import glob
import importlib
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from halfbyte import _core
from halfbyte._errors import InputError
from halfbyte._text import TOKENIZER_FILES, optional_json_object, read_json_object

_log = logging.getLogger("halfbyte")

_WEIGHTS = "model.safetensors"
_ROUNDING = "halfbyte.rounding"
_INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_WEIGHTS = "adapter_model.safetensors"
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "halfbyte.json",
    _INDEX,
    ADAPTER_CONFIG,
    *TOKENIZER_FILES,
)


def resolve_model(name: str | os.PathLike[str], *, weights: bool = True, revision: str = "") -> Path:
    """The folder of a whole model given by path or hub id. With `weights=False` none are downloaded."""
    return _with_config(name, _find(name, weights, revision))


def resolve_model_or_adapter(name: str | os.PathLike[str], revision: str = "") -> Path:
    """Of a model it downloads no weights, and of an adapter all."""
    folder = _find(name, False, revision)
    return folder if _core.is_adapter(folder) else _with_config(name, folder)


def base_of(adapter: Path) -> str:
    """The base that an adapter names: a folder, or a hub id with any revision."""
    name, revision = _core.adapter_base(adapter)
    for folder in (Path(os.path.expanduser(name)), adapter / name) if name else ():
        if os.path.isfile(folder / "config.json"):
            return os.path.abspath(folder)
    if looks_like_hub_id(name):
        return f"{name}@{revision}" if revision else name
    fault = f"its base, {name}, is not there" if name else "it names no base"
    raise InputError(
        f"{adapter} is an adapter, and {fault}; give the base as --model, with --set lora.adapter={adapter}"
    )


def _find(name: str | os.PathLike[str], weights: bool, revision: str) -> Path:
    folder = Path(os.path.expanduser(name))  # Path's own methods raise on an unknown user or a long name.
    if os.path.isfile(folder):
        if folder.name == "config.json" and not weights:
            return folder.parent
        raise InputError(f"{name} is a file; give the model's folder, which holds config.json")
    if not os.path.isdir(folder):
        if not looks_like_hub_id(os.fspath(name)):
            raise InputError(f'{name}: no such folder; give a model folder or a hub id like "owner/name"')
        folder = _download(*_pinned(os.fspath(name), revision, "model"), weights)
    return folder


def _with_config(name: str | os.PathLike[str], folder: Path) -> Path:
    if not (folder / "config.json").is_file():
        if _core.is_adapter(folder):
            raise InputError(
                f"{name} is an adapter, and a whole model is needed here; "
                "merge it into its base with `halfbyte export --format hf`"
            )
        if (folder / _ADAPTER_WEIGHTS).is_file():
            raise InputError(f"{name} has an adapter's weights, but no {ADAPTER_CONFIG}; copy that in")
        inner = min(folder.glob("*/config.json"), default=None)
        mend = f"did you mean {inner.parent}?" if inner else "give a model saved in the Hugging Face layout"
        raise InputError(f"{name} has no config.json; {mend}")
    return folder


def looks_like_hub_id(name: str) -> bool:
    return re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*(@[\w./-]+)?", name, re.ASCII) is not None


def code_files(folder: Path) -> list[str]:
    """The Python files that a model's configs name in "auto_map", and those that they import. None is run."""
    references: list[object] = []
    for config in ("config.json", "tokenizer_config.json"):
        entries = optional_json_object(folder / config).get("auto_map") or []
        for entry in entries.values() if isinstance(entries, dict) else [entries]:
            references += entry if isinstance(entry, list) else [entry]
    # A reference of the form "owner/name--module.Class" is to another repository.
    modules = [match[1] for entry in references if (match := re.fullmatch(r"(\w+)\.\w+", str(entry)))]
    for module in modules:  # The list grows on the way.
        if (path := folder / f"{module}.py").is_file():
            imports = re.findall(
                r"^\s*from\s+\.(\w*)\s+import\s+(\w*)", path.read_text("latin-1"), re.MULTILINE
            )
            modules += sorted({source or name for source, name in imports} - set(modules))
    return [f"{module}.py" for module in dict.fromkeys(modules)]


class HubDataset:
    """The files of a dataset on the hub, or those in the cache if the hub does not answer."""

    def __init__(self, name: str, revision: str) -> None:
        import huggingface_hub as hub

        self._name, self._revision = _pinned(name, revision, "data")
        self._cached: Path | None = None
        with hub_access(self._name, "dataset"):
            try:
                self.files = hub.list_repo_files(self._name, repo_type="dataset", revision=self._revision)
            except hub.errors.RevisionNotFoundError:
                raise
            except (
                Exception
            ) as error:  # The client's HTTP library, and so its errors, differ between versions.
                self._cached = self._snapshot(error)
                paths = self._cached.rglob("*")
                self.files = [path.relative_to(self._cached).as_posix() for path in paths if path.is_file()]
                if not hub.constants.HF_HUB_OFFLINE:
                    _log.warning(f"the hub did not list {self._name}, so its files in the cache are used")

    def fetch(self, file: str) -> Path:
        from huggingface_hub import hf_hub_download

        if self._cached:
            return self._cached / file
        with hub_access(self._name, "dataset"):
            return Path(hf_hub_download(self._name, file, repo_type="dataset", revision=self._revision))

    def _snapshot(self, failure: Exception) -> Path:
        from huggingface_hub import snapshot_download

        try:
            folder = snapshot_download(
                self._name,
                repo_type="dataset",
                revision=self._revision,
                local_files_only=True,
                allow_patterns=[],
            )
        except OSError:
            raise failure from None
        return Path(folder)


@contextmanager
def hub_access(name: str, kind: str, *, progress: bool = True) -> Iterator[None]:
    """Rewords the failures of the hub's client, and shows its progress bars only on a terminal."""
    from huggingface_hub import errors

    utils = importlib.import_module("huggingface_hub.utils")  # Its functions are not exported for typing.

    silence = not (progress and sys.stderr.isatty()) and "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ
    silence = silence and not utils.are_progress_bars_disabled()
    if silence:
        utils.disable_progress_bars()
    try:
        yield
    except InputError:
        raise
    except errors.GatedRepoError as error:
        raise InputError(
            f"the {kind} {name} is gated; accept its terms on the Hugging Face Hub, then set HF_TOKEN"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise InputError(
            f"the {kind} {name} has no such revision; give a branch, a tag or a commit"
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise InputError(
            f"{name} is neither a path here nor a {kind} on the Hugging Face Hub; "
            "check the spelling, and set HF_TOKEN if it is private"
        ) from error
    except Exception as error:  # The client's HTTP library, and so its errors, differ between versions.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{name} is not a path here, and could not be downloaded as a {kind} from the Hugging Face Hub "
            f"({cause}); check the name and the connection, or give a local path"
        ) from error
    finally:
        if silence:
            utils.enable_progress_bars()


def _pinned(name: str, revision: str, section: str) -> tuple[str, str | None]:
    """A hub id and its revision, which may follow it after an "@"."""
    repository, _, own = name.partition("@")
    if own and revision and own != revision:
        raise InputError(f"{name} names one revision, and {section}.revision another, {revision}; keep one")
    return repository, own or revision or None


def _download(name: str, revision: str | None, weights: bool) -> Path:
    from huggingface_hub import snapshot_download

    with hub_access(name, "model", progress=False):
        folder = Path(snapshot_download(name, revision=revision, allow_patterns=list(_SMALL_FILES)))

    def fetch(files: list[str]) -> None:
        if not all((folder / file).is_file() for file in files):
            with hub_access(name, "model"):
                # With a config among them, the client does not warn that no file matched.
                patterns = ["config.json", ADAPTER_CONFIG, *map(glob.escape, files)]
                snapshot_download(name, revision=folder.name, allow_patterns=patterns)

    if (folder / ADAPTER_CONFIG).is_file() and not (folder / _INDEX).is_file():
        fetch([_WEIGHTS] if (folder / "config.json").is_file() else [])  # It may be merged into those.
        if _core.is_adapter(folder):
            fetch(
                [_ADAPTER_WEIGHTS, _ROUNDING] if (folder / "halfbyte.json").is_file() else [_ADAPTER_WEIGHTS]
            )
            return folder
    _check_supported(folder, name)
    asked: list[str] = []
    with suppress(InputError):  # Only what is saved from the model needs its code.
        while weights and (code := code_files(folder)) != asked:
            fetch(asked := code)
    if not weights and not _tells_its_recipe(folder):
        return folder
    # Repositories often hold further copies of the weights. As in a folder, one whole file outranks an index.
    fetch([_WEIGHTS])
    shards = _shards(folder)
    fetch(shards)
    if optional_json_object(folder / "halfbyte.json").get("format_version", 1) != 1:
        fetch([_ROUNDING])
    for shard in shards:
        if not (folder / shard).is_file():
            raise InputError(f"{name} has no {shard}; only weights saved as safetensors can be read")
    return folder


def _check_supported(folder: Path, name: str) -> None:
    """Refuses what its configs show that we cannot run, before any weights are fetched."""
    if "model_type" in optional_json_object(folder / "config.json"):
        try:
            _core.max_positions(folder)
            _core.stored_settings(folder)
        except InputError as error:
            raise InputError(str(error).replace(str(folder), name)) from None


def _tells_its_recipe(folder: Path) -> bool:
    """Whether the weights must be fetched to learn which are quantized, since no index names them."""
    if (folder / _INDEX).is_file() or not (folder / "config.json").is_file():
        return False
    config = read_json_object(folder / "config.json")
    return "quantization_config" in config or (folder / "hf_quant_config.json").is_file()


def _shards(folder: Path) -> list[str]:
    if (folder / _WEIGHTS).is_file() or not (folder / _INDEX).is_file():
        return [_WEIGHTS]
    weight_map = read_json_object(folder / _INDEX).get("weight_map")
    if not isinstance(weight_map, dict):
        raise InputError(f'{folder / _INDEX} has no "weight_map"; the checkpoint is damaged')
    return sorted({str(shard) for shard in weight_map.values()})
