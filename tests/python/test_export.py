"""A policy leaves Halfbyte unharmed."""

import json
import shutil

import numpy as np
import pytest
import quantized_folders as folders
import support
from commands import halfbyte
from quantized_folders import export
from support import PROMPTS, open_engine

import halfbyte as hb

LAYOUTS = ["modelopt", "compressed-tensors"]
ASKED = [[5, 6, 7], [9] * 70]
ANSWERS = [list(range(40, 60)), list(range(100, 110))]


def scores(model, device="cpu", **options):
    return np.concatenate(hb.Policy.load(model, device=device, **options).score(ASKED, ANSWERS))


def quantization_config(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("recipe", ["nvfp4", "mxfp8"])
def test_an_export_holds_the_published_weights(tiny_model, tmp_path, device, layout, recipe):
    settings = {"recipe.preset": recipe, "recipe.quantize_attention": True, "engine.device": device}
    result = export(tiny_model, layout, tmp_path, settings=settings, shard_bytes=100_000)
    assert result["shards"] > 2
    folders.assert_same(folders.decoded(tmp_path), open_engine(tiny_model, settings).published())
    assert scores(tmp_path, device).tobytes() == scores(tiny_model, device, set=settings).tobytes()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_ignore_list_names_just_what_stays_in_bf16(tiny_model, tmp_path, layout):
    export(tiny_model, layout, tmp_path, settings={"recipe.keep": ["layers.1.mlp.experts"]})
    matrices = {
        name.rsplit(".", 1)[0]: kind
        for name, (kind, array) in folders.read(tmp_path).items()
        if array.ndim == 2 and "scale" not in name
    }
    plain = {module for module, kind in matrices.items() if kind == "BF16"}
    assert {module.split(".")[2] for module in matrices.keys() - plain} == {"0", "2"}
    ignored = set(quantization_config(tmp_path)["ignore"])
    if layout == "modelopt":
        fused = {f"model.layers.{n}.self_attn.qkv_proj" for n in range(4)}
        plain |= fused | {"model.layers.1.mlp.experts", "model.layers.3.mlp.experts"}
        legacy = json.loads((tmp_path / "hf_quant_config.json").read_text())["quantization"]
        assert (set(legacy["exclude_modules"]), legacy["kv_cache_quant_algo"]) == (ignored, None)
    assert ignored == plain


def test_the_export_of_a_run_is_the_trained_policy(tiny_model, tmp_path, device):
    """Reloaded in a new process, from the run's model and from its checkpoint."""
    support.train(tiny_model, tmp_path / "run", device=device, save_every=4, lr=1e-2)
    trained = scores(tmp_path / "run/model", device)
    assert np.abs(trained - scores(tiny_model, device)).max() > 0.1
    [checkpoint] = (tmp_path / "run/checkpoints").iterdir()
    for source, layout in [(tmp_path / "run/model", "compressed-tensors"), (checkpoint, "modelopt")]:
        done = halfbyte("export", "--model", source, "--format", layout, "--out", tmp_path / layout)
        assert done.returncode == 0, done.stderr
        assert scores(tmp_path / layout, device).tobytes() == trained.tobytes()
    export(checkpoint, "hf", tmp_path / "hf", device=device)
    assert (tmp_path / "hf/model.safetensors").read_bytes() == support.weights(tmp_path / "run")

    done = halfbyte(
        "generate", "--model", tmp_path / "modelopt", "Hi", "--max-tokens=8", "--json", "--device", device
    )
    [reloaded] = json.loads(done.stdout)["completions"]
    [original] = hb.Policy.load(tmp_path / "run/model", device=device).generate(["Hi"], max_tokens=8)
    assert np.float32(reloaded["logprobs"]).tobytes() == original.logprobs.tobytes()


def test_the_tokenizer_and_the_generation_config_go_along(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "chat_template.jinja").write_text("{{ messages[0].content }}")
    (model / "generation_config.json").write_text('{"eos_token_id": 3}')
    export(model, "modelopt", tmp_path / "out")
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        assert (tmp_path / "out" / name).read_bytes() == (model / name).read_bytes()
    assert json.loads((tmp_path / "out/generation_config.json").read_text()) == {"eos_token_id": [3, 256]}


def test_input_scales_are_the_largest_inputs_and_cover_idle_experts(tmp_path, device):
    """One prompt token and one drawn token reach two of the eight experts, in a model of one layer."""
    model = support.make_model(tmp_path, num_hidden_layers=1)
    engine = open_engine(model, {"engine.device": device})
    engine.score([[7]], [[0]])
    seen = engine.scorer_buffers()
    largest = {
        "up_proj": np.abs(seen["layer.mlp_input"][:1]).max(),
        "down_proj": np.abs(seen["layer.routed.hidden"][:2]).max(),
    }
    for layout, leaf, power in [
        ("modelopt", "input_scale", 1),
        ("compressed-tensors", "input_global_scale", -1),
    ]:
        export(model, layout, tmp_path / layout, [{"prompt": [7]}], max_tokens=1, device=device)
        tensors = folders.read(tmp_path / layout)
        for expert in range(8):
            for projection, amax in largest.items():
                _, scale = tensors[f"model.layers.0.mlp.experts.{expert}.{projection}.{leaf}"]
                assert scale.item() == pytest.approx((amax / 2688) ** power, rel=1e-6)


def test_without_data_the_export_says_what_it_needs(tiny_model, tmp_path):
    result = export(tiny_model, "modelopt", tmp_path / "a")
    assert "SGLANG_FLASHINFER_NVFP4_PER_TOKEN_ACTIVATION" in result["warnings"][0]
    result = export(tiny_model, "compressed-tensors", tmp_path / "b")
    assert "weight-only" in result["warnings"][0]
    assert quantization_config(tmp_path / "b")["config_groups"]["group_0"]["input_activations"] is None
    assert not any("input" in name.rsplit(".", 1)[1] for name in folders.read(tmp_path / "b"))
    result = export(tiny_model, "modelopt", tmp_path / "c", settings={"recipe.activation_scope": "none"})
    assert (result["warnings"], quantization_config(tmp_path / "c")["quant_algo"]) == ([], "W4A16_NVFP4")


def test_the_kl_is_that_of_each_way_of_serving(tiny_model, tmp_path, device):
    result = export(tiny_model, "modelopt", tmp_path, PROMPTS, device=device)
    prompts = [row["prompt"] for row in PROMPTS]
    held_out = hb.Policy.load(tiny_model, device=device).generate(np.repeat(prompts, 2).tolist(), 8)[1::2]
    ours = np.concatenate([completion.logprobs for completion in held_out])
    assert result["tokens"] == len(ours)
    for way, model, settings in [
        ("per-token", tmp_path, {"recipe.four_over_six": False}),
        ("weight-only", tmp_path, {"recipe.activation_scope": "none"}),
        ("bf16", tiny_model, {"recipe.preset": "bf16"}),
    ]:
        theirs = hb.Policy.load(model, device=device, set=settings).score(
            prompts, [c.tokens for c in held_out]
        )
        log_ratio = np.concatenate(theirs).astype(float) - ours
        assert result["kl"][way]["mean"] == pytest.approx(np.mean(np.expm1(log_ratio) - log_ratio), rel=1e-4)


def test_static_scales_round_the_activations(tiny_model, tmp_path, device):
    """Against a weight-only policy, they cost about what per-token scales cost."""
    weight_only = {"recipe.activation_scope": "none"}
    kl = export(tiny_model, "hf", tmp_path, PROMPTS * 4, weight_only, device=device)["kl"]
    assert kl["weight-only"]["mean"] == 0
    assert 0.5 < kl["static"]["mean"] / kl["per-token"]["mean"] < 2


@pytest.mark.parametrize(
    ("format", "flags", "message"),
    [("gguf", {}, "compressed-tensors"), ("modelopt", {"recipe": "bf16"}, "quantizes nothing")],
)
def test_an_impossible_export_writes_nothing(tiny_model, tmp_path, format, flags, message):
    with pytest.raises(hb.InputError, match=message):
        export(tiny_model, format, tmp_path / "out", **flags)
    assert not (tmp_path / "out").exists()


def test_an_export_never_overwrites(tiny_model):
    with pytest.raises(hb.InputError, match="new or empty folder"):
        export(tiny_model, "modelopt", tiny_model)
