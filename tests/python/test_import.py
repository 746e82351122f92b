"""Quantized checkpoints load as they are. oracles/test_compressed_tensors.py has some from another tool."""

import json
import shutil

import numpy as np
import pytest
import quantized_folders as folders
import support
from support import open_engine

import halfbyte as hb

EXPERT = "model.layers.1.mlp.experts.3.up_proj"
CONFIGS = {
    "modelopt": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    "mxfp8": {"quant_method": "mxfp8", "weight_block_size": [1, 32]},
    "fp8": {"quant_method": "fp8", "weight_block_size": [48, 48]},
}


def is_chosen(name):
    """No preset's choice: attention and the last layer are in, and one layer's down projections are out."""
    return name.endswith("_proj.weight") and not (".2.mlp." in name and "down_proj" in name)


def random_codes(kind, rows, cols, random):
    """Codes that no quantizer would choose, so that quantizing them again would show."""
    if kind == "modelopt":
        return {
            "weight": ("U8", random.integers(256, size=(rows, cols // 2)) & 0xDD),
            "weight_scale": ("F8_E4M3", random.integers(0x60, 0x7F, size=(rows, cols // 16))),
            "weight_scale_2": ("F32", random.uniform(1e-4, 2e-4)),
            "input_scale": ("F32", 0.01),
        }
    codes = random.integers(0x60, size=(rows, cols)) | random.choice([0, 0x80], (rows, cols))
    if kind == "mxfp8":
        scales = "U8", random.integers(119, 123, size=(rows, cols // 32))
    else:
        scales = "F32", random.uniform(0.01, 0.02, (-(-rows // 48), -(-cols // 48)))
    return {"weight": ("F8_E4M3", codes), "weight_scale_inv": scales}


def make_checkpoint(model, folder, kind):
    shutil.copytree(model, folder)
    random, tensors = np.random.default_rng(0), folders.read(folder)
    for name in filter(is_chosen, list(tensors)):
        for leaf, tensor in random_codes(kind, *tensors[name][1].shape, random).items():
            tensors[name.removesuffix("weight") + leaf] = tensor
    folders.write(folder, tensors)
    folders.edit_config(folder, quantization_config=CONFIGS[kind])
    return folder


@pytest.fixture
def checkpoint(tiny_model, tmp_path):
    return make_checkpoint(tiny_model, tmp_path / "checkpoint", "modelopt")


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("kind", "preset"),
    [("modelopt", None), ("modelopt", "nvfp4"), ("modelopt", "nvfp4-baseline"), ("mxfp8", None)],
)
def test_codes_scales_and_ignore_lists_stand(tiny_model, tmp_path, device, kind, preset, training):
    folder = make_checkpoint(tiny_model, tmp_path / "checkpoint", kind)
    settings = {"engine.device": device} | ({"recipe.preset": preset} if preset else {})
    folders.assert_same(open_engine(folder, settings, training=training).published(), folders.decoded(folder))


def test_an_export_repeats_the_imported_bytes(checkpoint, tmp_path, device):
    folders.export(checkpoint, "modelopt", tmp_path / "out", device=device)
    before, after = (
        {name: array for name, (_, array) in folders.read(folder).items() if "input_scale" not in name}
        for folder in (checkpoint, tmp_path / "out")
    )
    folders.assert_same(after, before)


@pytest.mark.parametrize("kind", CONFIGS)
def test_plain_recipes_decode(tiny_model, tmp_path, kind):
    folder = make_checkpoint(tiny_model, tmp_path / "checkpoint", kind)
    expected = folders.decoded(folder, block=(48, 48))
    folders.assert_same(open_engine(folder, {"recipe.preset": "fp32"}).published(), expected)
    rounded = open_engine(folder, {"recipe.preset": "bf16"}).published()
    for name, values in expected.items():
        np.testing.assert_allclose(rounded[name], values, rtol=2**-8)


def test_block_scaled_fp8_is_served_as_the_nvfp4_of_its_values(tiny_model, tmp_path, device):
    folder = make_checkpoint(tiny_model, tmp_path / "checkpoint", "fp8")
    folders.export(folder, "hf", tmp_path / "plain")
    assert "quantization_config" not in json.loads((tmp_path / "plain/config.json").read_text())
    engines = [open_engine(model, {"engine.device": device}) for model in (folder, tmp_path / "plain")]
    assert engines[0].settings.sections()["recipe"]["format"] == "nvfp4"
    folders.assert_same(*(engine.published() for engine in engines))


def test_training_starts_from_a_quantized_checkpoint(checkpoint, tmp_path, device):
    rows = support.train(checkpoint, tmp_path / "run", device=device)
    assert [row["logprob_diff_max"] for row in rows] == [0] * 4
    start, trained = (open_engine(folder) for folder in (checkpoint, tmp_path / "run/model"))
    assert trained.settings.sections()["recipe"] == start.settings.sections()["recipe"]
    change = trained.published()[f"{EXPERT}.weight"] - start.published()[f"{EXPERT}.weight"]
    assert 0 < np.linalg.norm(change) < 0.2 * np.linalg.norm(start.published()[f"{EXPERT}.weight"])


def test_static_scales_may_be_missing_or_left_over(checkpoint):
    expected = open_engine(checkpoint).score([[1, 2]], [list(range(50))])
    folders.edit(checkpoint, lambda tensors: tensors.pop(f"{EXPERT}.input_scale"))
    folders.edit(checkpoint, lambda t: t.update({"model.layers.0.self_attn.k_proj.k_scale": ("F32", 1.0)}))
    np.testing.assert_array_equal(open_engine(checkpoint).score([[1, 2]], [list(range(50))]), expected)


@pytest.mark.parametrize("recipe", ["nvfp4", "bf16"])
@pytest.mark.parametrize(
    ("leaf", "tensor"),
    [
        ("weight", None),
        ("weight_scale", None),
        ("weight_scale_2", None),
        ("pre_quant_scale", ("F32", np.ones(64))),
        ("weight", ("U8", np.zeros((64, 64)))),
        ("weight_scale", ("F32", np.ones((64, 4)))),
        ("weight_scale", ("F8_E4M3", np.full((64, 4), 0x7F))),
        ("weight_scale_2", ("F32", np.nan)),
        ("weight_scale_2", ("F32", np.ones(2))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_missing_unknown_or_damaged_tensor_is_named(checkpoint, recipe, leaf, tensor):
    name = f"{EXPERT}.{leaf}"
    folders.edit(checkpoint, lambda tensors: tensors.update({name: tensor}) if tensor else tensors.pop(name))
    with pytest.raises(hb.InputError, match=f'"{name}"'):
        hb.Policy.load(checkpoint, recipe, "cpu")


def grouped(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "quant_algo"),
        ({"quant_method": "awq"}, "quant_method"),
        (grouped(num_bits=4, type="int", group_size=16), "type"),
        (grouped(num_bits=4, type="float", group_size=32), "num_bits"),
        (grouped() | {"transform_config": {"config_groups": {}}}, "transform_config"),
    ],
)
def test_another_method_is_refused_by_name(checkpoint, config, name):
    folders.edit_config(checkpoint, quantization_config=config)
    with pytest.raises(hb.InputError, match=f'"{name}".*BF16 checkpoint'):
        hb.Policy.load(checkpoint, device="cpu")
