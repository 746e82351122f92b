"""Gathers settings: a model's recorded recipe, then files, then flags, then `--set`. Later ones win."""

import logging
import os
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from halfbyte import _core
from halfbyte._config.config import KEYS, NATIVE_DEFAULTS, PYTHON_SECTIONS, Config, Sections
from halfbyte._config.files import check_restorable, read_toml
from halfbyte._config.schema import takes_only_text
from halfbyte._config.synonyms import SYNONYMS
from halfbyte._errors import InputError
from halfbyte._hub import base_of, resolve_model, resolve_model_or_adapter

_log = logging.getLogger("halfbyte")

Overrides = Mapping[str, Any] | Sequence[str]
"""{"section.key": value}, {"section": {"key": value}} or ["section.key=value"]."""

Layer = dict[str, Any]

FLAGS = {
    "model": "model.path",
    "teacher": "model.teacher",
    "data": "data.source",
    "reward": "reward.function",
    "environment": "environment.factory",
    "tools": "tools.functions",
    "environment_factory": "tools.environment_factory",
    "recipe": "recipe.preset",
    "lora": "lora.rank",
    "device": "engine.device",
    "steps": "rl.steps",
    "epochs": "run.epochs",
    "prompts": "rl.prompts",
    "group": "rl.group",
    "max_tokens": "sampling.max_tokens",
    "temperature": "sampling.temperature",
    "lr": "optimizer.lr",
    "seed": "rl.seed",
    "max_staleness": "rl.max_staleness",
    "save_every": "run.save_every",
    "out": "run.out",
    "ray": "cluster.address",
    "samplers": "cluster.samplers",
    "trainers": "cluster.trainers",
}

# Spaces around these are part of the text. Around a name or a number they are not.
_PROSE = ("data.system_prompt", "data.prompt_suffix", "sampling.stop")

# A quantized checkpoint keeps these under any preset of its format.
_OF_STORED_CODES = (
    "quantize_experts",
    "quantize_shared_experts",
    "quantize_attention",
    "keep_first_layers",
    "keep_last_layers",
    "keep",
    "eight_bit",
    "bound",
)
# `auto` looks these up itself, for a model that has been calibrated.
CHOSEN_BY_AUTO = ("preset", "calibration_tokens", "activation_scope")


def load_config(
    file: str | os.PathLike[str] | None, flags: Mapping[str, Any], overrides: Overrides = ()
) -> Config:
    return build_config(read_layers(file, flags, overrides))


def read_layers(
    file: str | os.PathLike[str] | None, flags: Mapping[str, Any], overrides: Overrides = ()
) -> list[Layer]:
    """`flags` go by the names in FLAGS or by their keys, and None stands for one that was not given."""
    given = {FLAGS.get(flag, flag): value for flag, value in flags.items() if value is not None}
    if isinstance(rewards := given.get("reward.function"), list) and len(rewards) == 1:
        given["reward.function"] = rewards[0]
    if not isinstance(overrides, Mapping):
        overrides = dict(map(_parse_assignment, [overrides] if isinstance(overrides, str) else overrides))
    return [_flatten(read_toml(file, warn=True), f"{file}: ") if file else {}, given, _flatten(overrides, "")]


def build_config(layers: Sequence[Layer]) -> Config:
    given = merge(layers)
    check_restorable(given)
    config = Config.build(given)
    if not config.model.path:
        raise InputError("no model was given; pass --model with a folder or a hub id, or set model.path")
    folder = resolve_model_or_adapter(config.model.path, config.model.revision)
    named = config.native["lora"]["adapter"]
    adapter = _find_adapter(named) if named else None
    given_model = ""
    if _core.is_adapter(folder):
        if adapter and not adapter.samefile(folder):
            raise InputError(f"{config.model.path} is an adapter, and lora.adapter names another; keep one")
        adapter, given_model, base = folder, str(config.model.path), base_of(folder)
        layers = [*layers, {"model.path": base, "model.revision": ""}]
        folder = _find_base(base, adapter)
    trained_under = _core.recorded_settings(adapter) if adapter else None
    if adapter:
        layers = [*layers, {"lora.adapter": os.path.abspath(adapter)}]
    if trained_under and config.native["recipe"]["preset"] == "auto":
        _log.info(
            f"auto does not choose again for {adapter}, which keeps the recipe that it was trained under"
        )
        layers = [{key: value for key, value in layer.items() if key != "recipe.preset"} for layer in layers]
    return replace(_under_recorded_recipe(layers, folder, trained_under), given_model=given_model)


def _find_adapter(name: str) -> Path:
    try:
        folder = resolve_model_or_adapter(name)
    except InputError as error:
        raise InputError(f"lora.adapter: {error}") from None
    if not _core.is_adapter(folder):
        raise InputError(f"lora.adapter is {name}, which is a whole model; give that as --model")
    return folder


def _find_base(base: str, adapter: Path) -> Path:
    try:
        folder = resolve_model(base, weights=False)
        _core.stored_settings(folder)  # It refuses a base in a format that cannot be read.
    except InputError as error:
        raise InputError(
            f"{adapter} is an adapter of {base}: {error}\nTo name the base yourself, give it as --model, "
            f"with --set lora.adapter={adapter}"
        ) from None
    return folder


def _under_recorded_recipe(
    layers: Sequence[Layer], folder: Path, of_adapter: _core.Settings | None
) -> Config:
    stored = _core.stored_settings(folder)
    recorded = of_adapter or _core.recorded_settings(folder) or stored
    if recorded is None:
        return Config.build(merge(layers))
    recipe = recorded.sections()["recipe"]
    given = merge([_flatten({"recipe": recipe}, ""), *layers])
    asked = Config.build(given).native["recipe"]
    kept: tuple[str, ...] = _OF_STORED_CODES if stored and asked["format"] == recipe["format"] else ()
    if asked["preset"] == "auto" and recipe["calibration_tokens"]:
        kept = tuple(key for key in recipe if key not in CHOSEN_BY_AUTO)
    elif asked["preset"] == "auto" and kept:
        kept += ("kv_format",)
    given["recipe"] = {key: recipe[key] for key in kept} | given["recipe"]
    return Config.build(given)


def merge(layers: Sequence[Layer]) -> Sections:
    """A layer that names a preset starts that section afresh, and one that counts in steps forgets epochs."""
    sections: Sections = {}
    for layer in layers:
        if "rl.steps" in layer:
            sections.get("run", {}).pop("epochs", None)
        for key in layer:
            if key.endswith(".preset") and key.count(".") == 1:
                sections.pop(key.partition(".")[0], None)
        for key, value in layer.items():
            section, name, *inner = key.split(".", 2)
            table = sections.setdefault(section, {})
            if inner:  # As in data.template_args.enable_thinking.
                earlier = table.get(name)
                value = {**(earlier if isinstance(earlier, Mapping) else {}), inner[0]: value}
            table[name] = value
    return sections


def _flatten(values: Mapping[str, Any], origin: str) -> Layer:
    layer: Layer = {}
    for name, value in values.items():
        if "." not in name and isinstance(value, Mapping):
            layer |= {f"{name}.{key}": inner for key, inner in value.items()}
        else:
            layer[name] = value
    if origin:
        layer.pop("algorithm.delayed_gradient", None)  # It has no effect, but some stored runs name it.
    for key in layer:
        if ".".join(key.split(".")[:2]) not in KEYS:
            raise InputError(f'{origin}unknown setting "{key}"; {_hint(key[:200])}')
    return layer


def _hint(key: str) -> str:
    """A right name in the wrong section counts for more than a similar spelling."""
    parts = key.lower().replace("-", "_").split(".")
    section, name = parts[0], parts[-1]
    near = [known for known in KEYS if known.endswith(f".{name}")]
    if name in FLAGS and ".".join(parts) not in KEYS:
        near = [FLAGS[name]]
    elif name in SYNONYMS and not near:
        near = [SYNONYMS[name]]
    elif not near:  # In data.template_arg.tools, the misspelled name is the second.
        spellings = {name, *parts[1:2]}
        near = [known for known in KEYS if get_close_matches(known.split(".")[1], spellings, cutoff=0.7)]
    if near:
        return f"did you mean {get_close_matches('.'.join(parts[:2]), near, cutoff=0)[0]}?"
    if names := [known.split(".")[1] for known in KEYS if known.startswith(f"{section}.")]:
        return f"[{section}] has {', '.join(names)}"
    return f"the sections are {', '.join([*PYTHON_SECTIONS, *NATIVE_DEFAULTS])}"


def _parse_assignment(text: str) -> tuple[str, Any]:
    """The value is read as TOML, or else as text, so that it needs no quotes."""
    typed_key, equals, typed_value = text.partition("=")
    key, value = typed_key.strip(), typed_value.strip()
    if not equals:
        raise InputError(f'--set {text}: write it as section.key=value, as in "optimizer.lr=1e-5"')
    section, _, name = key.partition(".")
    is_text = isinstance(NATIVE_DEFAULTS.get(section, {}).get(name), str) or (
        section in PYTHON_SECTIONS and takes_only_text(PYTHON_SECTIONS[section], name)
    )
    is_spaced = typed_key != typed_key.rstrip()  # As in "key = value".
    unquoted = typed_value if (key in _PROSE or "." in name) and not is_spaced else value
    try:
        parsed = tomllib.loads(f"value = {value.lower() if value in ('True', 'False') else value}")["value"]
    except (ValueError, RecursionError):
        return key, unquoted
    return key, unquoted if is_text and not isinstance(parsed, str) else parsed
