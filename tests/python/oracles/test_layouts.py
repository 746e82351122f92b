"""Folders as Qwen3.5, Gemma 3 and gpt-oss are published: beside a vision tower, or in MXFP4."""

import shutil

import numpy as np
import peft
import pytest
import quantized_folders
import tiny_models
import torch
import transformers
from quantized_folders import export
from safetensors.torch import load_file, save_file
from support import open_engine, train
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import halfbyte as hb

FP32 = {"recipe.preset": "fp32"}
TOLERANCE = 1e-4

_QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
_QWEN_TOWER |= {"patch_size": 2, "num_position_embeddings": 4}
_SIGLIP = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
_SIGLIP |= {"patch_size": 2, "image_size": 32}
TOWERS = {"qwen3_5": _QWEN_TOWER, "qwen3_5_moe": _QWEN_TOWER, "gemma3": _SIGLIP}


def tensors_of(folder):
    return load_file(folder / "model.safetensors")


def save_multimodal(family, folder, **options):
    text = tiny_models.config_of(f"{family}_text")
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=TOWERS[family])
    model = tiny_models.randomized(
        transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    )
    model.save_pretrained(folder, **options)
    if family != "gemma3":
        save_file(tensors_of(folder) | {"mtp.fc.weight": torch.randn(64, 128)}, folder / "model.safetensors")
    return model


def carried(folder):
    marks = ("mtp.", "visual.", "vision_tower.", "multi_modal_projector.")
    return {name: x.numpy() for name, x in tensors_of(folder).items() if any(mark in name for mark in marks)}


@pytest.mark.parametrize("is_original", [True, False])
@pytest.mark.parametrize("family", TOWERS)
def test_a_multimodal_model_trains_its_text_and_keeps_the_rest(family, is_original, tmp_path):
    start = save_multimodal(family, tmp_path / "start", save_original_format=is_original)
    engine = open_engine(tmp_path / "start", FP32, training=True)
    assert tiny_models.largest_gap(engine, start) < TOLERANCE
    engine.supervise(*tiny_models.batch(), 1e-3)
    engine.save_model(tmp_path / "end")

    end, report = transformers.AutoModelForImageTextToText.from_pretrained(
        tmp_path / "end", dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    assert tiny_models.largest_gap(engine, end) < TOLERANCE < tiny_models.largest_gap(engine, start)
    assert len(carried(tmp_path / "start")) > 10
    np.testing.assert_equal(carried(tmp_path / "end"), carried(tmp_path / "start"))


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma3"])
@pytest.mark.filterwarnings("error:Found missing adapter keys")
def test_peft_puts_an_adapter_on_the_multimodal_model(family, tmp_path):
    base, batch = save_multimodal(family, tmp_path / "base"), tiny_models.batch()
    learner = hb.Learner.load(tmp_path / "base", "fp32", set={"lora.rank": 2})
    learner.backward(*batch, [np.ones(len(tokens)) for tokens in batch[1]])
    learner.step(1e-2)
    assert tiny_models.largest_gap(learner, base) > 100 * TOLERANCE
    adapted = peft.PeftModel.from_pretrained(base, learner.save(tmp_path / "adapter")).eval()
    assert tiny_models.largest_gap(learner, adapted) < TOLERANCE


def test_a_checkpoint_takes_the_other_tensors_along(tmp_path):
    save_multimodal("qwen3_5", tmp_path / "start")
    expected = carried(tmp_path / "start")
    (tmp_path / "start/preprocessor_config.json").write_text("{}")
    train(tmp_path / "start", tmp_path / "run", steps=1, data=[{"prompt": [1, 2]}, {"prompt": [3]}])
    shutil.rmtree(tmp_path / "start")
    export(tmp_path / "run/checkpoints/step-000001", "hf", tmp_path / "export")
    for saved in (tmp_path / "run/model", tmp_path / "export"):
        np.testing.assert_equal(carried(saved), expected)
        assert (saved / "preprocessor_config.json").exists()


def test_quantized_tensors_that_are_carried_become_bf16(tmp_path):
    save_multimodal("qwen3_5", start := tmp_path / "start")
    codes = np.arange(24).reshape(4, 6) + 0x30
    scales = np.float32([[1, 2], [4, 8]])
    mtp = {"mtp.fc.weight": ("F8_E4M3", codes), "mtp.fc.weight_scale_inv": ("F32", scales)}
    quantized_folders.edit(start, lambda tensors: tensors.update(mtp))
    tiny_models.edit_config(start, quantization_config={"quant_method": "fp8", "weight_block_size": [2, 3]})
    export(start, "hf", tmp_path / "end")
    saved = {name: x for name, x in tensors_of(tmp_path / "end").items() if name.startswith("mtp.")}
    assert [(name, x.dtype) for name, x in saved.items()] == [("mtp.fc.weight", torch.bfloat16)]
    np.testing.assert_equal(
        saved["mtp.fc.weight"].float().numpy(),
        quantized_folders.E4M3[codes] * np.kron(scales, np.ones((2, 3))),
    )


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_transformers_finds_every_tensor_of_a_quantized_export(family, tmp_path):
    pytest.importorskip("compressed_tensors")
    save_multimodal(family, tmp_path / "start")
    export(tmp_path / "start", "compressed-tensors", tmp_path / "end")
    for kind in (transformers.AutoModelForCausalLM, transformers.AutoModelForImageTextToText):
        _, report = kind.from_pretrained(tmp_path / "end", output_loading_info=True)
        assert not any(report.values()), report


def test_nvidias_mixed_release_runs_weight_only_on_its_own_codes(tmp_path):
    save_multimodal("qwen3_5_moe", tmp_path / "start")
    export(
        tmp_path / "start",
        "modelopt",
        folder := tmp_path / "mixed",
        settings={"recipe.quantize_shared_experts": True},
    )
    random, layers = np.random.default_rng(0), {}

    def mix(tensors):
        for name, (_, array) in list(tensors.items()):
            module = name.removesuffix(".weight")
            if name.endswith(".weight") and "_attn." in name and module.endswith(("_proj", "_qkv", "_z")):
                tensors[name] = "F8_E4M3", random.integers(0x40, size=array.shape)
                tensors[f"{module}.weight_scale"] = tensors[f"{module}.input_scale"] = "F32", 0.125
                layers[module] = {"quant_algo": "FP8"}
        tensors["lm_head.weight"] = "U8", random.integers(256, size=(101, 32))
        tensors["lm_head.weight_scale"] = "F8_E4M3", np.full((101, 4), 0x38)
        tensors["lm_head.weight_scale_2"] = "F32", 0.125
        layers["lm_head"] = {"quant_algo": "W4A16_NVFP4"}

    quantized_folders.edit(folder, mix)
    for name in ("halfbyte.json", "hf_quant_config.json"):
        (folder / name).unlink()
    mixed = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    tiny_models.edit_config(folder, quantization_config=mixed)
    engine = open_engine(folder)
    assert engine.settings.sections()["recipe"]["activation_scope"] == "none"
    published, tensors = engine.published(), quantized_folders.read(folder)
    for module in layers.keys() - {"lm_head"}:
        np.testing.assert_equal(
            published[f"{module}.weight"], quantized_folders.E4M3[tensors[f"{module}.weight"][1]] / 8
        )
    assert set(np.unique(np.abs(published["lm_head.weight"]) * 8)) == {0, 0.5, 1, 1.5, 2, 3, 4, 6}
    name = "model.language_model.layers.0.mlp.experts.1.up_proj.weight"
    np.testing.assert_equal(published[name], open_engine(tmp_path / "start").published()[name])


def as_mxfp4(folder, exponents):
    """Gives a gpt-oss random experts in MXFP4, and returns their values as transformers decodes them."""
    tensors, decoded = tensors_of(folder), {}
    generator = torch.Generator().manual_seed(0)
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), generator=generator).to(torch.uint8)
        scales = torch.randint(*exponents, blocks.shape[:-1], generator=generator).to(torch.uint8)
        blocks[0, 0, 0], scales[0, 0, 0] = 0, 0
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        decoded[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save_file(tensors, folder / "model.safetensors")
    tiny_models.edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    return decoded


@pytest.mark.parametrize(("exponents", "is_exact"), [((106, 124), True), ((100, 124), False)])
def test_mxfp4_experts_are_read_and_keep_their_values_in_nvfp4(tmp_path, exponents, is_exact):
    model = tiny_models.make("gpt_oss")
    model.save_pretrained(tmp_path)
    decoded = as_mxfp4(tmp_path, exponents)
    model.load_state_dict(decoded, strict=False)
    assert tiny_models.largest_gap(open_engine(tmp_path, FP32), model) < TOLERANCE

    published = open_engine(tmp_path, {"recipe.preset": "nvfp4"}).published()
    expected = tiny_models.by_checkpoint_name(decoded.items(), "gpt_oss")
    error, _ = tiny_models.worst(
        tiny_models.relative_errors({name: published[name] for name in expected}, expected)
    )
    assert error == 0 if is_exact else 0 < error < 0.1


def test_mxfp4_runs_weight_only_in_every_layer_and_training_keeps_its_values(tmp_path):
    tiny_models.make("gpt_oss", num_hidden_layers=4).save_pretrained(tmp_path)
    expected = tiny_models.by_checkpoint_name(as_mxfp4(tmp_path, (118, 124)).items(), "gpt_oss")
    engine = open_engine(tmp_path, training=True)
    recipe = engine.settings.sections()["recipe"]
    assert (recipe["format"], recipe["activation_scope"], recipe["keep_last_layers"]) == ("nvfp4", "none", 0)
    engine.supervise(*tiny_models.batch(), 1e-9)
    published = engine.published()
    errors = tiny_models.relative_errors({name: published[name] for name in expected}, expected)
    assert tiny_models.worst(errors)[0] < 1e-6


def test_a_damaged_mxfp4_scale_is_named(tmp_path):
    tiny_models.make("gpt_oss").save_pretrained(tmp_path)
    as_mxfp4(tmp_path, (255, 256))
    with pytest.raises(hb.InputError, match=r"_proj_scales.* holds NaN"):
        open_engine(tmp_path)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma3", "gpt_oss"])
def test_a_quantized_export_reloads_to_the_same_bits(family, tmp_path):
    if family in TOWERS:
        save_multimodal(family, tmp_path / "start")
    else:
        tiny_models.make(family).save_pretrained(tmp_path / "start")
    warnings = export(tmp_path / "start", "compressed-tensors", tmp_path / "end")["warnings"]
    assert any("only Halfbyte reads" in warning for warning in warnings) == (family == "gpt_oss")
    start, end = (open_engine(tmp_path / name).score(*tiny_models.batch()) for name in ("start", "end"))
    np.testing.assert_equal(end, start)
    assert set(carried(tmp_path / "start")) <= set(tensors_of(tmp_path / "end"))
