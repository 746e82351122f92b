"""Adapters against PEFT: its files load here, ours load there, and log-probs and gradients agree."""

import json
import shutil

import numpy as np
import peft
import pytest
import tiny_models
import torch
import transformers
from safetensors.torch import load_file, save_file
from test_layouts import save_multimodal

import halfbyte as hb

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
MLP = ["gate_proj", "up_proj", "down_proj"]
STACKED = ["experts.gate_up_proj", "experts.down_proj"]
PLAIN_SGD = {"optimizer.kind": "sgd", "optimizer.clip_norm": 0}
WEIGHTS = "adapter_model.safetensors"


def adapted(folder, family, **lora):
    """Saves a base and an adapter whose B is not zero, and returns PEFT's model."""
    tiny_models.make(family).save_pretrained(folder / "base")
    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "init_lora_weights": False, **lora})
    model = peft.get_peft_model(tiny_models.load(folder / "base"), config).eval()
    model.save_pretrained(folder / "adapter")
    return model


def in_peft(folder, adapter, **options):
    return peft.PeftModel.from_pretrained(tiny_models.load(folder / "base"), adapter, **options).eval()


def gap(folder, model):
    return tiny_models.largest_gap(hb.Policy.load(folder, "fp32"), model)


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("qwen3", {"target_modules": "all-linear"}),
        ("llama", {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1], "use_rslora": True}),
        (
            "qwen2",
            {
                "target_modules": ATTENTION,
                "rank_pattern": {"k_proj": 9},
                "alpha_pattern": {r"layers\.0\..*v_proj": 2, "v_proj": 11},
            },
        ),
        ("qwen3_moe", {"target_modules": ATTENTION + MLP}),
        ("qwen3_moe", {"target_modules": [], "target_parameters": STACKED[:1]}),
        ("qwen2_moe", {"target_modules": MLP}),
        (
            "mixtral",
            {"target_modules": ["q_proj"], "target_parameters": STACKED, "alpha_pattern": {"down_proj": 1}},
        ),
        ("granitemoe", {"target_modules": ATTENTION, "target_parameters": STACKED}),
        ("gpt_oss", {"target_modules": ATTENTION, "target_parameters": STACKED}),
        (
            "qwen3_5_moe_text",
            {"target_modules": ["in_proj_z", "out_proj", "q_proj"], "target_parameters": STACKED},
        ),
    ],
    ids=str,
)
def test_pefts_adapter_gives_its_log_probs_and_gradients_and_goes_back(tmp_path, family, lora):
    model = adapted(tmp_path, family, **lora)
    learner, batch = hb.Learner.load(tmp_path / "adapter", "fp32", set=PLAIN_SGD), tiny_models.batch()
    assert tiny_models.largest_gap(learner, model) < 1e-4 < 0.05 < gap(tmp_path / "base", model)

    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    before = np.concatenate(learner.score(*batch))
    (-torch.cat(tiny_models.log_probs(model, *batch)).sum()).backward()
    norm = torch.cat([parameter.grad.ravel() for parameter in trained]).norm().item()
    torch.optim.SGD(trained, lr=1e-3).step()
    learner.backward(*batch, [np.ones(len(tokens)) for tokens in batch[1]])
    assert learner.step(1e-3)["grad_norm"] == pytest.approx(norm, rel=1e-4)
    moved = np.abs(np.concatenate(learner.score(*batch)) - before).max()
    assert tiny_models.largest_gap(learner, model) < 1e-4 < moved / 100

    saved = learner.save(tmp_path / "saved")
    assert tiny_models.largest_gap(learner, in_peft(tmp_path, saved)) < 1e-4
    again = hb.Policy.load(saved).score(*batch)
    assert np.array_equal(np.concatenate(again), np.concatenate(learner.score(*batch)))


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        *((family, []) for family in ("qwen3", "qwen3_moe", "qwen2_moe", "mixtral", "granitemoe")),
        *((family, []) for family in ("qwen3_5_text", "gemma3_text", "gpt_oss")),
        ("qwen3_moe", ["layers.1"]),
        ("mixtral", ["layers.0"]),
        ("granitemoe", ["w1", "w3"]),
    ],
    ids=str,
)
def test_peft_loads_a_new_adapter(tmp_path, family, targets):
    tiny_models.make(family).save_pretrained(tmp_path / "base")
    learner = hb.Learner.load(tmp_path / "base", "fp32", lora=3, set={"lora.targets": targets})
    batch = tiny_models.batch()
    learner.backward(*batch, [np.ones(len(tokens)) for tokens in batch[1]])
    learner.step(1e-2)
    model = in_peft(tmp_path, learner.save(tmp_path / "saved"))
    assert tiny_models.largest_gap(learner, model) < 1e-4 < 0.05 < gap(tmp_path / "base", model)
    # As another program would have written it: with a module for each expert, and no record of ours.
    (tmp_path / "saved" / "halfbyte.json").unlink()
    assert gap(tmp_path / "saved", model) < 1e-4


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_an_adapter_of_a_multimodal_model_loads_unless_its_tower_has_trained(tmp_path, family):
    save_multimodal(family, tmp_path / "base")
    # This class holds Gemma's tower too, and Qwen's text model alone.
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=3, target_modules=["q_proj"])).eval()

    def save_trained(is_in_tower):
        for name, parameter in model.named_parameters():
            if "lora_B" in name and ("vision" in name) == is_in_tower:
                parameter.data.fill_(0.1)
        model.save_pretrained(tmp_path / "adapter")
        return tmp_path / "adapter"

    assert gap(save_trained(False), model) < 1e-4 < gap(tmp_path / "base", model) / 100
    if family == "gemma3":
        with pytest.raises(hb.InputError, match=r"vision_tower.*no part of the text model"):
            hb.Policy.load(save_trained(True))


def test_an_adapter_that_peft_has_saved_over_is_read_afresh(tmp_path):
    tiny_models.make("qwen3_moe").save_pretrained(tmp_path / "base")
    saved = hb.Learner.load(tmp_path / "base", "fp32", lora=3).save(tmp_path / "saved", optimizer=False)
    model = in_peft(tmp_path, saved, is_trainable=True)
    for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
        parameter.data.normal_(0, 0.05, generator=torch.Generator().manual_seed(0))
    model.save_pretrained(saved)
    assert gap(saved, model) < 1e-4


def test_a_merged_export_is_pefts_merge(tmp_path):
    from halfbyte._config import load_config
    from halfbyte._export import export

    model = adapted(tmp_path, "qwen2_moe", target_modules=ATTENTION + MLP)
    config = load_config(None, {"model": tmp_path / "adapter", "recipe": "fp32", "max_tokens": 4})
    result = export(config, "hf", tmp_path / "merged", limit=0, shard_bytes=10**9)
    assert result["kl"]["merged"]["mean"] < 1e-8
    ours, theirs = tiny_models.load(tmp_path / "merged").state_dict(), model.merge_and_unload().state_dict()
    torch.testing.assert_close(ours, theirs)


@pytest.fixture(scope="module")
def plain_adapter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("peft")
    adapted(folder, "qwen3_moe", target_modules=["q_proj"])
    return folder / "adapter"


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("use_dora", True),
        ("bias", "all"),
        ("lora_bias", True),
        ("modules_to_save", ["lm_head"]),
        ("init_lora_weights", "pissa_niter_4"),
        ("peft_type", "IA3"),
        ("task_type", "SEQ_CLS"),
        ("layer_replication", [[0, 2]]),
        ("use_some_later_method", {"scale": 2}),
        ("lora_alpha", "16"),
        ("alpha_pattern", {"(": 2}),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(plain_adapter, tmp_path, key, value):
    path = shutil.copytree(plain_adapter, tmp_path / "adapter") / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {key: value}))
    with pytest.raises(hb.InputError, match=key):
        hb.Policy.load(path.parent)


@pytest.mark.parametrize(
    ("module", "outputs", "value", "message"),
    [
        ("lm_head", 101, 0, "lm_head.*the head"),
        ("model.layers.0.mlp.gate", 6, 0, "a router"),
        ("model.layers.7.self_attn.q_proj", 128, 0, r"layers\.7.*another base"),
        ("model.layers.0.self_attn.k_proj", 65, 0, "k_proj.*another base"),
        ("model.layers.0.mlp.experts.2.up_proj", 32, 0, "all or none"),
        ("model.layers.0.mlp.experts", 33, 0, "do not fit this model's experts"),
        ("model.layers.0.self_attn.k_proj", 64, np.nan, "k_proj holds NaN"),
    ],
)
def test_a_module_that_cannot_be_honoured_is_refused_by_name(
    plain_adapter, tmp_path, module, outputs, value, message
):
    path = shutil.copytree(plain_adapter, tmp_path / "adapter") / WEIGHTS
    factors = {"A": torch.ones(6, 64), "B": torch.full((outputs, 6), float(value))}
    added = {f"base_model.model.{module}.lora_{name}.weight": factor for name, factor in factors.items()}
    save_file(load_file(plain_adapter / WEIGHTS) | added, path)
    with pytest.raises(hb.InputError, match=message):
        hb.Policy.load(path.parent)
