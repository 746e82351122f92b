"""The model that a benchmark runs: a real shape, with random weights."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from halfbyte import _core
from halfbyte._config.config import Config, native_settings
from halfbyte._config.layers import build_config, read_layers
from halfbyte._errors import InputError
from halfbyte._hub import base_of, resolve_model_or_adapter
from halfbyte._model import ModelFiles
from halfbyte._plan import describe_shrinking
from halfbyte._text import text_config

Row = dict[str, Any]

QWEN3_30B_A3B = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "eos_token_id": 151645,
}


@dataclass(frozen=True)
class BenchModel:
    model: str | None = None
    layers: int | None = None
    recipe: str | None = None
    device: str | None = None
    overrides: Sequence[str] = ()
    lora: int | None = None
    routes: str = "plain"

    @property
    def name(self) -> str:
        return self.model or "Qwen3-30B-A3B"

    def shape(self, default_layers: int | None = None) -> dict[str, Any]:
        """The model's config.json, cut to the number of layers that was asked for."""
        shape: dict[str, Any] = dict(QWEN3_30B_A3B)
        if self.model:
            folder = resolve_model_or_adapter(self.model)
            if _core.is_adapter(folder):
                raise InputError(
                    "a benchmark draws its own weights, so give this adapter's base as --model "
                    f"{base_of(folder)}, and its rank as --lora"
                )
            path = folder / "config.json"
            try:
                shape = dict(json.loads(path.read_bytes()))
            except (OSError, TypeError, ValueError, RecursionError) as error:
                raise InputError(f"{path} is not a model's config: {error}") from None
        text = shape["text_config"] if isinstance(shape.get("text_config"), dict) else shape
        if self.routes != "plain":  # A tied head would draw the same token for ever.
            shape["tie_word_embeddings"] = text["tie_word_embeddings"] = False
        own = text.get("num_hidden_layers")
        layers = self.layers or (min(default_layers, own) if default_layers and isinstance(own, int) else own)
        if layers != own:
            text["num_hidden_layers"] = layers
            text.pop("layer_types", None)
            text["mlp_only_layers"] = [i for i in text.get("mlp_only_layers") or () if i < layers]
        return shape

    def open(
        self,
        shape: Mapping[str, Any],
        defaults: Mapping[str, Any] | None = None,
        forced: Mapping[str, Any] | None = None,
        *,
        training: bool = False,
        longest_prompt: int = 1,
    ) -> _core.Engine:
        """The user's settings go between the benchmark's `defaults` and those that it has `forced`."""
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(shape))
            flags = {
                "model": folder,
                "model.random_weights": True,
                "recipe": self.recipe,
                "device": self.device,
                "lora": self.lora,
            }
            _, chosen, given = read_layers(None, flags, self.overrides)
            if given.get("engine.draft_tokens"):
                raise InputError(
                    "drafts cannot be measured on random weights, so engine.draft_tokens must be 0"
                )
            ours = {**(defaults or {}), "engine.draft_tokens": 0}
            config: Config = build_config([chosen, ours, given, dict(forced or {})])
            return ModelFiles(Path(folder), None).open_engine(
                config, training=training, longest_prompt=longest_prompt, routes=self.routes
            )

    def capacity(self) -> _core.Capacity:
        return _core.Capacity.free(native_settings({"engine": {"device": self.device or "auto"}}))

    def is_on_gpu(self) -> bool:
        return self.device != "cpu" and _core.gpu_is_present()


def heading(model: BenchModel, shape: Mapping[str, Any], engine: _core.Engine) -> Row:
    """What every benchmark's result starts with."""
    return subject(model, shape, engine) | bandwidth(engine)


def bandwidth(engine: _core.Engine) -> Row:
    """Measuring it takes up to 2 GiB that no plan counts."""
    return {"copy_bytes_per_second": _core.bench_copy(engine)}


def subject(model: BenchModel, shape: Mapping[str, Any], engine: _core.Engine) -> Row:
    settings = engine.settings.sections()
    recipe, rank = settings["recipe"], settings["lora"]["rank"]
    is_shrunk = model.recipe == "auto" and recipe["keep_last_layers"] == 0
    return {
        "device": engine.device,
        "model": model.name,
        "layers": text_config(shape)["num_hidden_layers"],
        "recipe": recipe["preset"],
        **({"quantized": describe_shrinking(recipe)} if is_shrunk else {}),
        **({"lora": rank} if rank else {}),
        "weights": "random",
        "routes": model.routes,
    }
