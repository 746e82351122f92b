"""Opens a model's engine together with its tokenizer."""

import json
import logging
import shutil
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from halfbyte import _core
from halfbyte._calibration import calibrate, fitted_tokens, recipe_name
from halfbyte._cluster.engine import AnyEngine
from halfbyte._config import Config
from halfbyte._errors import InputError
from halfbyte._hub import code_files, resolve_model
from halfbyte._plan import workload_of
from halfbyte._records import write_atomically, writing
from halfbyte._text import TOKENIZER_FILES, Tokenizer, optional_json_object, text_config
from halfbyte._text.replies import ReplyReader
from halfbyte._text.tokenizer import listed_ids

_log = logging.getLogger("halfbyte")

_GENERATION_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id")


@dataclass(frozen=True)
class ModelFiles:
    """What is known of a model before its weights are read, which is enough to check a run's inputs."""

    folder: Path
    tokenizer: Tokenizer | None
    rounding: _core.Rounding | None = None
    """A calibrated one that is not in `folder`."""

    precision: dict[str, Any] | None = None
    """What `calibrated` measured."""

    adapter: Path | None = None
    """The one to start from. `folder` is its base."""

    @classmethod
    def find(cls, config: Config) -> "ModelFiles":
        model = config.model
        if config.native["recipe"]["kv_format"] != "bf16":  # Some models refuse it, and need no download.
            _core.parameter_count(
                resolve_model(model.path, weights=False, revision=model.revision), config.settings
            )
        folder = resolve_model(model.path, weights=not model.random_weights, revision=model.revision)
        adapter = config.native["lora"]["adapter"]
        files = cls(folder, None, adapter=Path(adapter) if adapter else None)
        tokenizer = Tokenizer.load(files._tokenizer_folder)
        return replace(files, tokenizer=tokenizer and tokenizer.limited_to(_core.max_positions(folder)))

    @property
    def _tokenizer_folder(self) -> Path:
        """An adapter may have been trained with a chat template of its own."""
        return self.adapter if self.adapter and (self.adapter / "tokenizer.json").is_file() else self.folder

    def calibrated(
        self,
        config: Config,
        prompts: Sequence[Sequence[int]] = (),
        *,
        measure: bool = False,
        workload: _core.Workload | None = None,
    ) -> tuple[Config, "ModelFiles"]:
        """Fits and chooses what the recipe leaves open, and returns what an engine should be opened with.

        `auto` makes room for the `workload`, which by default is inference.
        """
        workload = workload or workload_of(config, training=False)
        config, rounding, precision = calibrate(
            config, self.folder, self.tokenizer, prompts, measure, workload
        )
        return config, replace(self, rounding=rounding, precision=precision)

    def open_engine(
        self, config: Config, *, training: bool, longest_prompt: int = 1024, routes: str = "plain"
    ) -> _core.Engine:
        """`routes` is for random weights."""
        files = self
        if self.precision is None:
            config, files = self.calibrated(config, workload=workload_of(config, training, longest_prompt))
        seed = config.native["rl"]["seed"] if config.model.random_weights else None
        texts = self.token_texts(config.native["sampling"]["stop"])
        engine = _core.Engine.open(
            self.folder,
            config.settings,
            training,
            seed,
            longest_prompt=longest_prompt,
            rounding=files.rounding,
            routes=_core.RandomRoutes[routes],
        )
        if self.tokenizer:
            engine.set_vocabulary(self.tokenizer.size, self.tokenizer.eos_token_ids)
        engine.set_token_texts(texts)
        for warning in engine.warnings:
            _log.warning(warning)
        return engine

    def token_texts(self, stops: Sequence[str]) -> _core.TokenTexts:
        """What the sampler finds stop strings by. It takes a second to make, so without stops it is empty."""
        if not stops:
            return _core.TokenTexts([], [])
        if self.tokenizer is None:
            raise InputError(f"{self.folder} has no tokenizer.json; use stop_token_ids in place of stop")
        texts = [self.tokenizer.token_bytes(token) for token in range(self.tokenizer.size)]
        return _core.TokenTexts(texts, list(self.tokenizer.special_tokens))

    def recipe_figures(self, config: Config) -> dict[str, Any]:
        """What a summary says of the recipe."""
        recipe = config.native["recipe"]
        return {
            "recipe": recipe["preset"],
            "calibration_tokens": fitted_tokens(recipe),
            "kl_from_bf16": (self.precision or {}).get("kl_from_bf16"),
        }

    def decode(self, tokens: Iterable[int]) -> str:
        """Without a tokenizer there is no text."""
        return self.tokenizer.decode(tokens) if self.tokenizer else ""

    def decode_reply(self, tokens: Iterable[int]) -> str:
        """Harmony keeps its marks, without which its channels would run together."""
        return self._reader.decode(tokens) if self._reader.is_harmony else self.decode(tokens)

    @cached_property
    def _reader(self) -> ReplyReader:
        return ReplyReader(self.tokenizer)

    def need_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise InputError(
                f"{self.folder} has no tokenizer.json; add one, or give token ids instead of text"
            )
        return self.tokenizer

    def plain_bytes(self, config: Config) -> int:
        """The size of the weights when they are saved unquantized."""
        return _width(config) * _core.parameter_count(self.folder, config.settings)

    def trained_bytes(self, config: Config) -> int:
        """The most that the weights which train take in a file. PEFT's repeat a factor that modules share."""
        if not config.has_adapter:
            return self.plain_bytes(config)
        return 2 * _width(config) * _core.adapter_parameter_count(self.folder, config.settings)

    def rounding_bytes(self, config: Config) -> int:
        """The most that a calibrated rounding adds to either."""
        return self.plain_bytes(config) * 17 // 32 if config.native["recipe"]["calibration_tokens"] else 0

    def copy_tokenizer(self, destination: Path) -> None:
        """With its chat templates, and the code that the model's configs name."""
        wanted = [(self._tokenizer_folder, pattern) for pattern in TOKENIZER_FILES]
        for folder, pattern in wanted + [(self.folder, name) for name in code_files(self.folder)]:
            for path in filter(Path.is_file, folder.glob(pattern)):
                copy = destination / path.relative_to(folder)
                with writing(copy):
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(path, copy)

    def complete(self, saved: Path, stop_token_ids: Sequence[int]) -> None:
        """Adds to a folder that the engine saved what other programs need to run the model as we did."""
        self.copy_tokenizer(saved)
        self.list_end_tokens(saved, stop_token_ids)

    def list_end_tokens(self, saved: Path, stop_token_ids: Sequence[int]) -> None:
        """An adapter gets a generation config only where its base's would not do."""
        source = self.folder if _core.is_adapter(saved) else saved
        path = source / "generation_config.json"
        config = text_config(optional_json_object(source / "config.json"))
        # With this file there, transformers looks for no token in config.json.
        tokens = {key: config[key] for key in _GENERATION_TOKENS if config.get(key) is not None}
        generation = optional_json_object(path) if path.exists() else tokens
        listed = generation.get("eos_token_id")
        own = list(self.tokenizer.eos_token_ids) if self.tokenizer else []
        ends = listed_ids(config.get("eos_token_id") if listed is None else listed, own, list(stop_token_ids))
        if ends != listed_ids(listed):
            text = json.dumps(generation | {"eos_token_id": ends}, indent=2)
            write_atomically(saved / path.name, text + "\n")


def _width(config: Config) -> int:
    return 4 if config.native["recipe"]["format"] == "fp32" else 2


def describe(engine: AnyEngine) -> str:
    settings = engine.settings.sections()
    recipe, lora = recipe_name(settings["recipe"]), settings["lora"]
    adapter = (
        " under an adapter"
        if lora["adapter"]
        else f" under an adapter of rank {lora['rank']}"
        if lora["rank"]
        else ""
    )
    unit, suffix = (1e9, "B") if engine.parameters >= 1e9 else (1e6, "M")
    return f"{engine.parameters / unit:.3g}{suffix} parameters{adapter}, recipe {recipe}, on {engine.device}"


def token_ids(values: Any, name: str) -> list[int]:
    """Refuses what the engine's 32-bit ids cannot hold; the engine checks them against the vocabulary."""
    values = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(values, Sequence | Iterator):
        with suppress(TypeError, OverflowError):
            return array("i", list(values)).tolist()
    raise InputError(f"{name} must be a list of token ids, not {values!r:.80}")
