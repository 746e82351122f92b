"""The model card of a run's model, as the Hugging Face hub reads one."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

from halfbyte._calibration import recipe_name
from halfbyte._config import Config

_METHODS = {
    "rl": "reinforcement learning",
    "sft": "supervised fine-tuning",
    "distill": "on-policy distillation",
}
_WHOLE = (
    "The weights are stored unquantized. Halfbyte applies the recipe as it loads them, and `halfbyte export` "
    "writes them quantized for other engines."
)
_ADAPTER = (
    "This is a LoRA adapter in PEFT's files. Halfbyte applies the recipe to its base as it loads that, and "
    "`halfbyte export` measures it on the base in BF16, or merges it."
)
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")


def model_card(config: Config, summary: Mapping[str, Any]) -> str:
    """It may be published, so it has no local path and no row of the data."""
    native, method, measure = config.native, config.run.method, config.run.measure
    recipe = native["recipe"]["preset"]
    header: dict[str, Any] = {
        "library_name": "peft" if config.has_adapter else "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["halfbyte", recipe, native["algorithm"]["preset"] if method == "rl" else method],
    }
    # An adapter pins its base's revision.
    base = str(config.model.path).partition("@")[0] if config.given_model else config.model.path
    if _is_on_hub(base) and not config.model.random_weights:
        header["base_model"] = base
    if _is_on_hub(config.data.source):
        header["datasets"] = [config.data.source]
    lora = native["lora"]
    sizes = [f"{key} {lora[key]:g}" for key in ("rank", "alpha") if lora[key]]
    facts = {
        "Starting model": "random weights" if config.model.random_weights else _name(base),
        "Starting adapter": _name(config.given_model or lora["adapter"]),
        "LoRA": "" if lora["adapter"] else ", ".join(sizes),
        "Teacher": _name(config.model.teacher),
        "Data": _name(config.data.source),
        "Algorithm": native["algorithm"]["preset"] if method == "rl" else "",
        "Steps": f"{summary['steps']:,}, of {native['rl']['prompts']:,} prompts each",
        "Learning rate": f"{native['optimizer']['lr']:g}",
        "Seed": str(native["rl"]["seed"]),
    }
    for label, before, after in (
        (f"Training {measure}", summary[f"{measure}_first"], summary[f"{measure}_last"]),
        (f"Held-out {measure}", summary["eval_before"], summary["eval_after"]),
    ):
        if before is not None and after is not None:
            facts[label] = f"{before:.3f} at the start, {after:.3f} at the end"
        elif after is not None:
            facts[label] = f"{after:.3f} at the end"
    lines = [
        "---",
        *(f"{key}: {json.dumps(value)}" for key, value in header.items()),  # JSON is YAML.
        "---",
        "",
        f"# {_name(base)} after {_METHODS[method]}",
        "",
        f"Trained with Halfbyte {summary['halfbyte_version']} under the recipe "
        f"`{recipe_name(native['recipe'])}`, which the figures below were measured under. "
        f"{_ADAPTER if config.has_adapter else _WHOLE}",
        "",
        "| | |",
        "|---|---|",
        *(f"| {label} | {text} |" for label, text in facts.items() if text),
    ]
    return "\n".join(lines) + "\n"


def _is_on_hub(source: Any) -> bool:
    is_id = isinstance(source, str) and _HUB_ID.fullmatch(source) is not None
    return is_id and not os.path.exists(source)


def _name(source: Any) -> str:
    """As code, so that Markdown leaves it as it is."""
    if not isinstance(source, str | os.PathLike) or not (text := os.fspath(source)):
        return ""
    name = text if _is_on_hub(text) else os.path.basename(os.path.abspath(text))
    return "`" + re.sub(r"[`\r\n]", " ", name).replace("|", "\\|") + "`"
