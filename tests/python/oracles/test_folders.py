"""Model folders go both ways between transformers and the engine."""

import json
import shutil

import numpy as np
import pytest
import tiny_models
import torch
import transformers.dynamic_module_utils
from quantized_folders import export
from safetensors.torch import load_file, save_file
from support import open_engine, train

import halfbyte as hb

FP32 = {"recipe.preset": "fp32"}
TOLERANCE = 1e-4
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
EXPERT = "model.layers.1.mlp.experts.3.up_proj.weight"


def edit_tensors(folder, edit):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    edit(tensors)
    save_file(tensors, path)


@pytest.fixture
def folder(tmp_path):
    tiny_models.make("qwen3_moe").save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("sharded", [False, True], ids=["whole", "sharded"])
@pytest.mark.parametrize("stacked", [False, True], ids=["separate", "stacked"])
def test_reads_what_transformers_saves(tmp_path, dtype, sharded, stacked):
    model = tiny_models.make("qwen2_moe").to(dtype)
    model.save_pretrained(
        tmp_path, max_shard_size="100KB" if sharded else "1GB", save_original_format=not stacked
    )
    files = list(tmp_path.glob("*.safetensors"))
    assert (len(files) > 1) == sharded
    assert any(name.endswith("gate_up_proj") for file in files for name in load_file(file)) == stacked
    masters = open_engine(tmp_path, FP32, training=True).masters()
    np.testing.assert_equal(masters, tiny_models.by_checkpoint_name(model.float().named_parameters()))


@pytest.mark.parametrize(
    "edit",
    [
        lambda tensors: tensors.update({HEAD: tensors[EMBEDDING].clone()}),
        lambda tensors: tensors.update({HEAD: tensors.pop(EMBEDDING)}),
        lambda tensors: tensors.update({"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}),
    ],
    ids=["both-of-a-tied-pair", "the-head-of-a-tied-pair", "rotary-frequencies"],
)
def test_harmless_leftovers_change_nothing(tmp_path, edit):
    model = tiny_models.make("llama", tie_word_embeddings=True)
    model.save_pretrained(tmp_path)
    edit_tensors(tmp_path, edit)
    assert tiny_models.largest_gap(open_engine(tmp_path, FP32), model) < TOLERANCE


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop(EXPERT), f'{EXPERT}" is missing'),
        (lambda tensors: tensors.pop(HEAD), f'{HEAD}" is missing'),
        (lambda tensors: tensors.update({"lm_head.bias": torch.ones(101)}), 'lm_head.bias" is no part'),
        (lambda tensors: tensors.update({EXPERT: torch.ones(64, 32)}), rf'{EXPERT}" has shape \[64,32\]'),
        (lambda tensors: tensors.update({EXPERT: tensors[EXPERT].int()}), f'{EXPERT}" has type I32'),
        (lambda tensors: tensors[EXPERT][5, 5].fill_(torch.nan), f'{EXPERT}" holds NaN'),
    ],
    ids=["missing-expert", "missing-head", "unknown", "shape", "type", "nan"],
)
def test_a_wrong_tensor_is_named(folder, edit, message):
    edit_tensors(folder, edit)
    with pytest.raises(hb.InputError, match=message):
        open_engine(folder)


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"model_type": "mamba"}, "model_type"),
        ({"architectures": ["Qwen3MoeForSequenceClassification"]}, "architectures"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"use_sliding_window": True, "sliding_window": 0}, "sliding_window"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
        ({"model_type": "gemma3_text", "architectures": None, "attn_logit_softcapping": 50.0}, "softcapping"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type"),
        ({"rope_scaling": {"type": "longrope"}}, "longrope"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"num_experts_per_tok": 7}, "num_experts_per_tok"),
        ({"hidden_size": None}, "hidden_size"),
        ({"tie_word_embeddings": True}, "tie_word_embeddings"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unsupported_setting_is_named(folder, changes, name):
    tiny_models.edit_config(folder, **changes)
    with pytest.raises(hb.InputError, match=name):
        open_engine(folder)


def test_an_index_cannot_name_a_file_outside_its_folder(folder):
    inner = folder / "inner"
    inner.mkdir()
    (inner / "config.json").write_text((folder / "config.json").read_text())
    index = {"weight_map": {HEAD: "../model.safetensors"}}
    (inner / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(hb.InputError, match="not the name of a file in this folder"):
        open_engine(inner)


@pytest.mark.parametrize("family", tiny_models.CONFIGS)
def test_transformers_loads_a_trained_model_and_agrees(family, tmp_path):
    start = tiny_models.make(family, tie_word_embeddings=family == "qwen3")
    start.save_pretrained(tmp_path / "start")
    engine = open_engine(tmp_path / "start", FP32, training=True)
    engine.supervise(*tiny_models.batch(), 1e-3)
    engine.save_model(tmp_path / "end")
    assert tiny_models.largest_gap(engine, start) > 0.1
    assert tiny_models.largest_gap(engine, tiny_models.load(tmp_path / "end")) < TOLERANCE


@pytest.mark.parametrize("recipe", ["nvfp4", "mxfp8", "bf16"])
def test_a_saved_model_holds_the_rounded_masters_and_reloads_to_the_same_bits(folder, device, recipe):
    settings = {"recipe.preset": recipe, "engine.device": device}
    engine = open_engine(folder, settings, training=True)
    engine.supervise(*tiny_models.batch(), 1e-3)
    engine.save_model(folder / "end")
    rounded = {name: torch.tensor(x).bfloat16().float().numpy() for name, x in engine.masters().items()}
    saved = tiny_models.load(folder / "end").named_parameters()
    np.testing.assert_equal(tiny_models.by_checkpoint_name(saved), rounded)
    reloaded = open_engine(folder / "end", settings)
    np.testing.assert_equal(reloaded.score(*tiny_models.batch()), engine.score(*tiny_models.batch()))


@pytest.mark.parametrize(
    ("in_config", "generation", "expected"),
    [
        (None, None, [256]),
        (7, None, [7, 256]),
        (7, {"do_sample": True}, [7, 256]),
        (7, {"eos_token_id": 9}, [9, 256]),
    ],
)
def test_what_is_saved_lists_every_end_token(tiny_model, tmp_path, in_config, generation, expected):
    source = shutil.copytree(tiny_model, tmp_path / "source")
    config = json.loads((source / "config.json").read_text()) | {"eos_token_id": in_config, "pad_token_id": 3}
    (source / "config.json").write_text(json.dumps(config))
    if generation:
        (source / "generation_config.json").write_text(json.dumps(generation))
    export(source, "hf", tmp_path / "saved")
    before, after = (
        transformers.AutoModelForCausalLM.from_pretrained(f) for f in (source, tmp_path / "saved")
    )
    assert after.generation_config.eos_token_id == expected
    for kept in ("pad_token_id", "do_sample"):
        assert getattr(after.generation_config, kept) == getattr(before.generation_config, kept)


def test_what_is_saved_loads_wherever_its_source_did(tiny_model, tmp_path, monkeypatch):
    source = shutil.copytree(tiny_model, tmp_path / "source")
    config = json.loads((source / "config.json").read_text()) | {"eos_token_id": None}
    files = {
        "config.json": json.dumps(config | {"auto_map": {"AutoConfig": "configuration_lab.LabConfig"}}),
        "configuration_lab.py": "from .base import Base\n\nclass LabConfig(Base): ...\n",
        "base.py": "from transformers import Qwen3MoeConfig as Base\n",
        "unrelated.py": "",
        "chat_template.jinja": "{{ messages[0].content }}",
        "additional_chat_templates/grounded.jinja": "From the sources: {{ messages[0].content }}",
    }
    (source / "additional_chat_templates").mkdir()
    for name, text in files.items():
        (source / name).write_text(text)
    stops = {"sampling.stop_token_ids": [10]}
    train(source, tmp_path / "run", steps=1, set=stops)
    export(tmp_path / "run/checkpoints/step-000001", "hf", tmp_path / "export", settings=stops)

    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    for saved in (tmp_path / "run/model", tmp_path / "export"):
        assert (
            type(transformers.AutoConfig.from_pretrained(saved, trust_remote_code=True)).__name__
            == "LabConfig"
        )
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(saved)
        chat = [{"role": "user", "content": "Q"}]
        assert (
            tokenizer.apply_chat_template(chat, chat_template="grounded", tokenize=False)
            == "From the sources: Q"
        )
        assert transformers.GenerationConfig.from_pretrained(saved).eos_token_id == [256, 10]
        assert not (saved / "unrelated.py").exists()
