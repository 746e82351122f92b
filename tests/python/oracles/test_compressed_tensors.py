"""Exports as transformers and compressed-tensors read them, and checkpoints as the latter writes them."""

import json

import numpy as np
import pytest
import quantized_folders as folders
import tiny_models
import torch
from safetensors.torch import load_file
from support import open_engine

pytest.importorskip("compressed_tensors")

from compressed_tensors.compressors import BaseCompressor, ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

DATA = [{"prompt": [1, 2, 3]}, {"prompt": [4, 5]}]


@pytest.mark.parametrize("family", ["qwen3", "qwen2_moe"])
def test_transformers_loads_the_hf_export(tmp_path, family):
    tiny_models.make(family).save_pretrained(tmp_path / "model")
    assert folders.export(tmp_path / "model", "hf", tmp_path / "out", shard_bytes=50_000)["shards"] > 1
    model = tiny_models.load(tmp_path / "out")
    assert tiny_models.largest_gap(open_engine(tmp_path / "out", {"recipe.preset": "fp32"}), model) < 1e-4
    masters = open_engine(tmp_path / "model", {"recipe.preset": "bf16"}).published()
    folders.assert_same(tiny_models.by_checkpoint_name(model.named_parameters()), masters)


@pytest.mark.parametrize(("recipe", "data"), [("nvfp4", DATA), ("nvfp4", None), ("mxfp8", None)])
def test_the_library_decodes_our_export(tmp_path, recipe, data):
    tiny_models.make("qwen2_moe").save_pretrained(tmp_path / "model")
    folders.export(tmp_path / "model", "compressed-tensors", tmp_path / "out", data, recipe=recipe)
    config = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]
    scheme = QuantizationConfig.model_validate(config).config_groups["group_0"]
    compressor = BaseCompressor.get_value_from_registry(config["format"])
    assert compressor.can_compress(torch.nn.Linear, scheme)

    tensors, checked = load_file(tmp_path / "out/model.safetensors"), 0
    for name, ours in open_engine(tmp_path / "model", {"recipe.preset": recipe}).published().items():
        module = name.removesuffix("weight")
        if ours.ndim == 2 and module[:-1] not in config["ignore"]:
            state = {
                key.removeprefix(module): value for key, value in tensors.items() if key.startswith(module)
            }
            theirs = compressor.decompress(state, scheme)["weight"]  # It decodes to BF16.
            np.testing.assert_allclose(theirs.float().numpy(), ours, rtol=2**-8, err_msg=name)
            checked += 1
    assert checked == 2 * 6 * 3


def test_transformers_runs_our_weight_only_export(tmp_path):
    import transformers

    tiny_models.make("qwen3").save_pretrained(tmp_path / "model")
    folders.export(tmp_path / "model", "compressed-tensors", tmp_path / "out")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype=torch.bfloat16)
    gaps = {}
    for folder in ("model", "out"):
        ours = open_engine(tmp_path / folder, {"recipe.preset": "fp32"}).score(*tiny_models.batch())
        with torch.no_grad():
            theirs = torch.cat(tiny_models.log_probs(model, *tiny_models.batch())).float().numpy()
        gaps[folder] = np.abs(np.concatenate(ours) - theirs).mean()
    assert gaps["out"] < 0.03 < gaps["model"] / 2


def compress(model, preset, ignore, folder):
    """Min-max scales, as llm-compressor finds them. Returns the weights that the library then decodes."""
    scheme = preset_name_to_scheme(preset, ["Linear"])
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=ignore))
    for module in model.modules():
        if not hasattr(module, "weight_scale"):
            continue
        weight, outer = module.weight.data, None
        if hasattr(module, "weight_global_scale"):
            outer = module.weight_global_scale.data = generate_gparam(
                weight.min().float(), weight.max().float()
            )
        if hasattr(module, "input_global_scale"):
            module.input_global_scale.data.fill_(100)
        down, across = module.weight_scale.shape
        blocks = weight.reshape(down, -1, across, weight.shape[1] // across)
        scales, _ = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights, outer)
        module.weight_scale.data = scales.to(module.weight_scale.dtype)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {name: value.float().numpy() for name, value in model.state_dict().items()}


@pytest.mark.parametrize(
    ("preset", "format", "scope"),
    [
        ("NVFP4", "nvfp4", "token"),
        ("NVFP4A16", "nvfp4", "none"),
        ("MXFP8", "mxfp8", "token"),
        ("FP8_BLOCK", "", ""),
    ],
)
def test_the_librarys_checkpoints_load(tmp_path, device, preset, format, scope):
    model = tiny_models.make("qwen3", hidden_size=128, intermediate_size=256, head_dim=64).to(torch.bfloat16)
    theirs = compress(model, preset, ["lm_head", "re:.*layers.1.self_attn.o_proj"], tmp_path)
    decoded = open_engine(tmp_path, {"recipe.preset": "fp32"}).published()
    for name, ours in decoded.items():
        np.testing.assert_allclose(ours, theirs[name], rtol=2**-8, err_msg=name)
    if format:
        engine = open_engine(tmp_path, {"engine.device": device})
        recipe = engine.settings.sections()["recipe"]
        assert (recipe["format"], recipe["activation_scope"]) == (format, scope)
        assert recipe["keep"] == ["model.layers.1.self_attn.o_proj"]
        folders.assert_same(engine.published(), decoded)
