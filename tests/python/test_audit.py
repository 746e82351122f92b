"""`halfbyte audit` runs a layer at a time. These tests hold it to engines that run the whole model."""

import json
import shutil
import tomllib

import numpy as np
import pytest
from commands import halfbyte
from support import PROMPTS, make_model, open_engine, write_rows

import halfbyte as hb
from halfbyte._audit import audit
from halfbyte._config import load_config

# Qwen2-MoE, with a shared expert, biases and one dense layer.
MIXED = {"model_type": "qwen2_moe", "mlp_only_layers": [1], "intermediate_size": 96}
MIXED |= {"shared_expert_intermediate_size": 32, "architectures": ["Qwen2MoeForCausalLM"]}
TEXTS = np.random.default_rng(0).integers(256, size=(8, 41)).tolist()
CHOOSING, HELD_OUT = TEXTS[::2], TEXTS[1::2]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("mixed"), **MIXED)


def run(model, settings=None, *, texts=TEXTS, budget=None, device="cpu"):
    flags = {"model": model, "data": [{"input_ids": ids} for ids in texts], "device": device}
    config = load_config(None, flags, {"engine.micro_batch_tokens": 140, **(settings or {})})
    return audit(config, tokens=sum(len(ids) - 1 for ids in texts), budget=budget, is_text=True)


@pytest.fixture(scope="module")
def result(model, device):
    return run(model, device=device)


def score(model, settings, device, prompts, responses):
    policy = hb.Policy.load(model, device=device, set=settings)
    return np.array(policy.score(prompts, responses), dtype=np.float64)


def loss_of(model, settings, device):
    return -score(model, settings, device, [t[:1] for t in HELD_OUT], [t[1:] for t in HELD_OUT]).mean()


def test_each_loss_is_the_trainers(model, result, device):
    assert list(result["recipes"]) == ["bf16", "mxfp8", "nvfp4", "nvfp4-baseline"]
    for name, row in result["recipes"].items():
        assert row["loss"] == pytest.approx(loss_of(model, {"recipe.preset": name}, device), rel=1e-12)
    chosen = loss_of(model, {"recipe": result["recipe"]}, device)
    assert result["choices"]["sensitive"]["loss"] == pytest.approx(chosen, rel=1e-12)


def test_a_recipe_of_ones_own(model):
    own = {"quantize_attention": True, "activation_scope": "none", "keep": ["layers.2.*.down_proj"]}
    result = run(model, {"recipe": own})
    assert result["recipes"]["given"]["loss"] == pytest.approx(
        loss_of(model, {"recipe": own}, "cpu"), rel=1e-12
    )
    chosen = loss_of(model, {"recipe": result["recipe"]}, "cpu")
    assert result["choices"]["sensitive"]["loss"] == pytest.approx(chosen, rel=1e-12)
    assert np.isnan(result["layers"][0]["activation_error"])


def test_kl_and_agreement_match_whole_distributions(model):
    texts = [ids[:5] for ids in TEXTS[:4]]
    result = run(model, texts=texts)

    def predictions(half, **recipe):
        contexts = [ids[:end] for ids in half for end in range(1, 5)]
        pairs = [(context, [token]) for context in contexts for token in range(257)]
        return score(model, {"recipe": recipe}, "cpu", *zip(*pairs, strict=True)).reshape(-1, 257)

    def kl(half, **recipe):
        exact = predictions(half, preset="bf16")
        return (np.exp(exact) * (exact - predictions(half, **recipe))).sum(axis=1)

    row, by_sequence = result["recipes"]["nvfp4"], kl(texts[1::2]).reshape(2, -1).mean(axis=1)
    assert row["kl"] == pytest.approx(by_sequence.mean(), rel=1e-3)
    assert row["kl_error"] == pytest.approx(by_sequence.std(ddof=1) / 2**0.5, rel=1e-2)
    tops = [predictions(texts[1::2], preset=name).argmax(axis=1) for name in ("bf16", "nvfp4")]
    assert row["top_token_agreement"] == np.mean(tops[0] == tops[1])
    saved = kl(texts[::2], keep_last_layers=0) - kl(texts[::2], keep_last_layers=0, keep=["layers.2"])
    assert result["layers"][2]["kl_saved"] == pytest.approx(saved.mean(), rel=1e-2)


def test_fewer_bits_diverge_more(result):
    rows = [result["recipes"][name] for name in ("bf16", "mxfp8", "nvfp4-baseline")]
    assert (rows[0]["kl"], rows[0]["routing_flips"], rows[0]["top_token_agreement"]) == (0, 0, 1)
    assert 0 < rows[1]["kl"] < rows[2]["kl"] and 0 < rows[1]["routing_flips"] < rows[2]["routing_flips"] < 0.3
    assert rows[0]["weight_bytes"] > rows[1]["weight_bytes"] > rows[2]["weight_bytes"]


def test_errors_are_those_of_gaussian_values(result):
    values = np.random.default_rng(0).normal(size=(256, 256)).astype(np.float32)
    for suffix, four_over_six in (("", False), ("_four_over_six", True)):
        rounded = hb.quantize(values, scope="tensor", four_over_six=four_over_six).dequantize()
        expected = np.linalg.norm(rounded - values) / np.linalg.norm(values)
        for layer in result["layers"]:
            assert layer["weight_error" + suffix] == pytest.approx(expected, rel=0.02)
            assert layer["activation_error" + suffix] == pytest.approx(expected, rel=0.1)
    assert all(row["activation_error_four_over_six"] < row["activation_error"] for row in result["layers"])


def test_gradients_are_the_trainers(model, result, device):
    def gradient(**recipe):
        engine = open_engine(model, {"recipe": recipe, "engine.device": device}, training=True)
        engine.accumulate_likelihood([t[:1] for t in CHOOSING], [t[1:] for t in CHOOSING])
        named = engine.gradients()
        return np.concatenate([named[n].ravel() for n in sorted(named) if "layers." in n]).astype(np.float64)

    gradients = {mode: gradient(backward=mode) for mode in ("dequantized", "high-precision")}
    others = {"bf16": gradient(preset="bf16"), "dequantized": gradients["dequantized"]}
    for mode, own in gradients.items():
        row, norm = result["backward"][mode], np.linalg.norm(own)
        assert row["norm"] == pytest.approx(norm, rel=1e-4)
        for name, other in others.items():
            assert row[f"cosine_{name}"] == pytest.approx(
                own @ other / norm / np.linalg.norm(other), abs=1e-5
            )
            assert row[f"norm_ratio_{name}"] == pytest.approx(norm / np.linalg.norm(other), rel=1e-4)


def test_the_gradient_on_own_samples_has_weights_that_sum_to_zero(model):
    prompts = [text[:5] for text in TEXTS[:2]]
    flags = {"model": model, "data": [{"input_ids": ids} for ids in prompts], "device": "cpu"}
    config = load_config(None, flags, {"sampling.max_tokens": 12, "sampling.ignore_eos": True})
    result = audit(config, tokens=24, budget=None, is_text=False)

    learner = hb.Learner.load(model, device="cpu", set={"sampling.ignore_eos": True})
    response = learner.generate(prompts, max_tokens=12, seed=0, ignore_eos=True)[0].tokens
    learner.backward(prompts[:1], [response], [np.resize([1, -1], 12) / 12])
    named = learner._engine.gradients()
    norm = np.linalg.norm(np.concatenate([named[name].ravel() for name in named if "layers." in name]))
    assert result["backward"]["dequantized"]["norm"] == pytest.approx(norm, rel=1e-3)


def test_the_budget_goes_to_the_layer_that_matters(tmp_path):
    """The experts of all layers but one write nothing, so quantizing them costs nothing."""
    folder = make_model(tmp_path)
    path = folder / "model.safetensors"
    data = bytearray(path.read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    for name, entry in json.loads(data[8:start]).items():
        if "down_proj" in name and "layers.1." not in name:
            first, end = entry["data_offsets"]
            data[start + first : start + end] = bytes(end - first)
    path.write_bytes(data)

    result = run(folder)
    last, sensitive = result["choices"]["last"], result["choices"]["sensitive"]
    assert (last["layers"], sensitive["layers"]) == ([3], [1]) and sensitive["kl"] == 0 < last["kl"]
    assert sensitive["weight_bytes"] == last["weight_bytes"] == result["budget_bytes"]
    assert run(folder, budget=f"{result['budget_bytes'] - 1}B")["recipe"]["keep"] == []
    assert len(run(folder, budget="1GiB")["recipe"]["keep"]) == 4


def test_the_printed_recipe_can_be_pasted(tiny_model, tmp_path):
    data = write_rows(tmp_path / "data.jsonl", PROMPTS)
    arguments = ["audit", f"--model={tiny_model}", f"--data={data}", "--tokens=64", "--max-tokens=8"]
    printed = halfbyte(*arguments).stdout
    result = json.loads(halfbyte(*arguments, "--json").stdout)
    assert result["text"] == "sampled" and 64 <= result["tokens"] + result["held_out_tokens"] < 72
    assert tomllib.loads(printed[printed.index("# The sensitive") :]) == {"recipe": result["recipe"]}
    assert f"{result['recipes']['nvfp4']['kl']:.4f}" in printed


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"budget": "24"}, "give a size with its unit"),
        ({"budget": "1KiB"}, "with no layer kept; give at least that"),
        ({"settings": {"recipe.preset": "bf16"}}, "nothing to audit"),
        ({"texts": TEXTS[:1]}, "needs two rows"),
        ({"texts": [[1, 2], [3, 999]]}, "999"),
    ],
)
def test_refusals(model, changes, message):
    with pytest.raises(hb.InputError, match=message):
        run(model, **changes)


def test_what_cannot_fit_is_refused_before_any_weight_is_read(model, tmp_path):
    config = json.loads((model / "config.json").read_text())
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"hidden_size": 2**16, "intermediate_size": 2**18})
    )
    shutil.copy(model / "model.safetensors", tmp_path)
    with pytest.raises(hb.InputError, match=r"no room for the audit: .* GiB, and CPU"):
        run(tmp_path)
