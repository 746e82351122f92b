import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from halfbyte import _core
from halfbyte._bench.model import BenchModel
from halfbyte._config import Config
from halfbyte._config.config import Sections, changed_from_preset
from halfbyte._config.files import to_toml
from halfbyte._config.layers import Layer, build_config, merge
from halfbyte._errors import InputError
from halfbyte._records import with_counts
from halfbyte._text import text_config

_DEFAULTS = {"sampling.max_tokens": 8192}
_WORKERS = ("samplers", "trainers")
_COUNTS = ("steps", "staleness_max", "kv_tokens", "preemptions", "groups_dropped", "gradient_spikes")


@dataclass(frozen=True, eq=False)
class Study:
    """A model, a run's settings, and the machine to run them on."""

    name: str
    shape: Mapping[str, Any]
    """The model's config.json."""
    config: Config
    setup: Mapping[str, Any]
    """Fields of `_core.Setup`."""

    @classmethod
    def build(cls, given: Sequence[Layer], setup: Mapping[str, Any], layers: int | None = None) -> "Study":
        """None in `setup` stands for the default."""
        given = [_DEFAULTS, *given]
        config = Config.build(merge(given))
        if config.model.path:
            config = build_config(given)
        model = BenchModel(str(config.model.path) if config.model.path else None, layers)
        cluster = merge(given).get("cluster", {})
        chosen = {name: getattr(config.cluster, name) for name in _WORKERS if name in cluster}
        chosen |= {name: value for name, value in setup.items() if value is not None}
        if chosen.get("samplers") == 0:
            chosen.setdefault("trainers", 1)
        defaults = {name: getattr(_core.Setup(), name) for name in setup}
        return cls(model.name, model.shape(), config, defaults | chosen)

    def scenario(self) -> _core.Scenario:
        setup = _core.Setup()
        for name, value in self.setup.items():
            try:
                setattr(setup, name, value)
            except TypeError:
                raise InputError(
                    f"--{name.replace('_', '-')} is {value!r:.40}, which is out of range"
                ) from None
        return _core.Scenario(
            json.dumps(self.shape), f"{self.name}'s config.json", self.config.settings, setup
        )

    def report(self, outcome: _core.Outcome) -> dict[str, Any]:
        totals = outcome.totals
        return {
            "model": self.name,
            "layers": text_config(self.shape)["num_hidden_layers"],
            "recipe": self.config.native["recipe"]["preset"],
            "max_staleness": self.config.native["rl"]["max_staleness"],
            "sync_every": self.config.native["rl"]["sync_every"],
            **self.setup,
            "projected": not _core.cards()[self.setup["card"]],
            **with_counts(totals, _COUNTS),
            **{name: bool(totals[name]) for name in ("stable", "shards_gradients")},
            "history": outcome.history,
        }

    def search(self, *, recipe: bool, max_staleness: bool, sync_every: bool) -> "Study":
        """The fastest stable setting. Each flag lets that setting vary."""
        for candidate in self.scenario().explore(recipe, max_staleness, sync_every):
            if candidate.is_best:
                sections = _sections_of(self.config) | candidate.settings.sections()
                return Study(self.name, self.shape, Config.build(sections), self.setup)
        raise InputError(
            "none of the settings tried is stable; leave --recipe and --max-staleness to the search"
        )

    def run_config(self) -> str:
        """TOML for `halfbyte train`: what a search may change, and whatever else is not the default."""
        own, defaults = _sections_of(self.config), _sections_of(Config.build({}))
        always = ("recipe.preset", "rl.max_staleness", "rl.sync_every")
        sections: Sections = {"model": {}}
        for name, section in own.items():
            changed = {key for key, value in section.items() if value != defaults[name][key]}
            if "preset" in section:
                changed = changed & {"preset"} | changed_from_preset(name, section).keys()
            sections[name] = {k: v for k, v in section.items() if k in changed or f"{name}.{k}" in always}
        model = str(self.config.model.path or f"Qwen/{self.name}")
        sections["model"]["path"] = str(Path(model).parent) if Path(model).is_file() else model
        if self.setup["samplers"]:
            sections["cluster"] |= {name: self.setup[name] for name in _WORKERS}
        else:
            sections["cluster"] = {}
        return to_toml({name: section for name, section in sections.items() if section})


def _sections_of(config: Config) -> Sections:
    """What `[eval]` would take from other sections stays unset."""
    return config.sections() | {"eval": dict(vars(config.eval))}
