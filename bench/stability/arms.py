"""What the study compares. An arm is a recipe in a regime; within a regime, all else is the same."""

from dataclasses import dataclass

Settings = dict[str, object]

COMMON: Settings = {
    "reward.function": "exact",
    "reward.workers": 1,
    "rl.prompts": 16,
    "rl.group": 8,
    "optimizer.lr": 1e-4,
    "optimizer.warmup_steps": 10,
    "algorithm.importance": "truncate",
    "eval.samples": 2,
    "engine.threads": 1,
    "engine.max_sequences": 128,
    "log.samples": 0,
    "log.progress": False,
    "run.save_model": False,
    "run.save_minutes": 0.5,
    "run.keep_checkpoints": 1,
}

RECIPES: dict[str, Settings] = {
    "bf16": {"preset": "bf16"},
    "full": {"preset": "nvfp4"},
    "baseline": {"preset": "nvfp4-baseline"},
    "sampler-only": {"preset": "nvfp4-baseline", "trainer_format": "bf16"},
    "pretraining": {
        "preset": "nvfp4-baseline",
        "activation_scope": "tensor",
        "weight_blocks": "16x16",
        "backward": "quantized",
    },
    "no-dequantized": {"preset": "nvfp4", "backward": "high-precision"},
    "no-four-over-six": {"preset": "nvfp4", "four_over_six": False},
    "no-bf16-layers": {"preset": "nvfp4", "quantize_shared_experts": True, "keep_last_layers": 0},
}

# A regime's settings, and its recipes. Its learning rate is where its baseline arms failed in a pilot.
REGIMES: dict[str, tuple[Settings, list[str]]] = {
    "fresh": ({}, list(RECIPES)),
    "stale": (
        {"rl.max_staleness": 8, "engine.max_sequences": 1152, "optimizer.lr": 6e-5},
        ["bf16", "full", "baseline", "sampler-only"],
    ),
}


@dataclass(frozen=True)
class Arm:
    regime: str
    recipe: str

    @property
    def name(self) -> str:
        return f"{self.regime}.{self.recipe}"

    @property
    def settings(self) -> Settings:
        recipe = {f"recipe.{key}": value for key, value in RECIPES[self.recipe].items()}
        return COMMON | REGIMES[self.regime][0] | recipe


ARMS = [Arm(regime, recipe) for regime, (_, recipes) in REGIMES.items() for recipe in recipes]
