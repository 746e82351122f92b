"""Translates between the page's controls and a study."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

from halfbyte import _core
from halfbyte._config import Config
from halfbyte._config.config import Sections
from halfbyte._errors import InputError
from halfbyte._report.chart import colour
from halfbyte._simulate import figures
from halfbyte._simulate.study import Study

Values = dict[str, Any]

_SETTINGS = {"max_staleness": "rl", "sync_every": "rl", "prompts": "rl", "max_tokens": "sampling"}
_SETUP = ("card", "samplers", "trainers", "median_length", "sigma")

# The default model has no shared expert, so the page also offers one that has.
_OTHER_MODELS = {
    "Qwen1.5-MoE-A2.7B": {
        "architectures": ["Qwen2MoeForCausalLM"],
        "model_type": "qwen2_moe",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "num_experts": 60,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1408,
        "shared_expert_intermediate_size": 5632,
        "max_position_embeddings": 8192,
        "rope_theta": 1e6,
        "tie_word_embeddings": False,
    }
}


def describe(study: Study) -> Values:
    """The controls' first values, and the choices of those that have any."""
    return {
        "values": _values(study),
        "models": list(_OTHER_MODELS | {study.name: study.shape}),
        "cards": _core.cards(),
    }


def outcome(study: Study, query: Mapping[str, str]) -> Values:
    study = _adjusted(study, query)
    scenario = study.scenario()
    result = scenario.simulate()
    return study.report(result) | {
        "timeline": result.timeline,
        "timeline_steps": _core.TIMELINE_STEPS,
        "has_shared_experts": scenario.has_shared_experts,
        "charts": {"drift": figures.drift(result.history), "reward": figures.reward(result.history)},
    }


def frontier(study: Study, query: Mapping[str, str]) -> Values:
    """Besides the controls, `query` has the throughput and the drift of the setting to ring."""
    chosen = {name: _parse(name, query.get(name, "0"), 0.0) for name in ("tokens_per_second", "drift")}
    if not all(0 <= value < 1e15 for value in chosen.values()):
        raise InputError("tokens_per_second and drift must be finite, and not negative")
    by_recipe = _explore(study, tuple(item for item in query.items() if item[0] not in chosen))
    return {
        "points": [point for own in by_recipe.values() for point in own],
        "colours": {recipe: colour(index) for index, recipe in enumerate(by_recipe)},
        "chart": figures.frontier(by_recipe, chosen),
    }


@lru_cache(maxsize=8)  # Most controls move only the ring.
def _explore(study: Study, query: tuple[tuple[str, str], ...]) -> dict[str, list[Values]]:
    """Every preset at every bound, syncing at each step."""
    scenario = _adjusted(study, dict(query, sync_every="1")).scenario()
    by_recipe: dict[str, list[Values]] = {}
    for candidate in scenario.explore(recipe=True, max_staleness=True, sync_every=False):
        native = candidate.settings.sections()
        recipe, bound = native["recipe"]["preset"], native["rl"]["max_staleness"]
        point = {
            name: getattr(candidate, name)
            for name in ("tokens_per_second", "drift", "is_stable", "is_on_frontier", "is_best")
        }
        point["values"] = _switches(native["recipe"]) | {"max_staleness": bound, "sync_every": 1}
        point["note"] = f"{recipe}, bound {bound}: drift {candidate.drift:.2f}"
        by_recipe.setdefault(recipe, []).append(point)
    return by_recipe


def _switches(recipe: Mapping[str, Any]) -> Values:
    kept = recipe["keep_last_layers"]
    return {
        "format": recipe["format"],
        "dequantized": recipe["backward"] == "dequantized",
        "four_over_six": recipe["four_over_six"],
        "keep_last": (recipe["keep_last_fraction"] if kept < 0 else kept) > 0,
        "keep_shared": not recipe["quantize_shared_experts"],
    }


def _values(study: Study) -> Values:
    native = study.config.native
    return {
        "model": study.name,
        **_switches(native["recipe"]),
        **{key: native[section][key] for key, section in _SETTINGS.items()},
        **{key: study.setup[key] for key in _SETUP},
    }


def _parse(name: str, text: str, like: Any) -> Any:
    try:
        return {"0": False, "1": True}[text] if isinstance(like, bool) else type(like)(text)
    except (KeyError, ValueError):
        kind = {bool: "0 or 1", int: "a whole number"}.get(type(like), "a number")
        raise InputError(f"{name} is {text!r:.40}; it must be {kind}") from None


def _adjusted(study: Study, query: Mapping[str, str]) -> Study:
    first = _values(study)
    values = first | {name: _parse(name, text, first[name]) for name, text in query.items() if name in first}
    shapes = _OTHER_MODELS | {study.name: study.shape}
    if values["model"] not in shapes:
        raise InputError(f"model is {values['model']!r:.40}; it must be one of {', '.join(shapes)}")

    sections: Sections = {name: dict(section) for name, section in study.config.native.items()}
    for key, section in _SETTINGS.items():
        sections[section][key] = values[key]
    sections["recipe"] |= {
        "format": values["format"],
        "backward": "dequantized" if values["dequantized"] else "high-precision",
        "four_over_six": values["four_over_six"],
        "quantize_shared_experts": not values["keep_shared"],
    }
    if values["keep_last"] != first["keep_last"]:
        sections["recipe"] |= {
            "keep_last_layers": -1,
            "keep_last_fraction": 0.15 if values["keep_last"] else 0,
        }
    return replace(
        study,
        name=values["model"],
        shape=shapes[values["model"]],
        config=Config.build(sections),
        setup={**study.setup, **{key: values[key] for key in _SETUP}},
    )
