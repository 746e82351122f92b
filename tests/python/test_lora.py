"""Runs that train adapters, and what they save. oracles/test_peft.py checks them against PEFT."""

import json
import logging
import shutil

import pytest
import support
from commands import command, halfbyte
from in_process import stand_in_for_ray
from support import PROMPTS, train, untimed

import halfbyte as hb
from halfbyte._bench.model import QWEN3_30B_A3B
from halfbyte._config import load_config
from halfbyte._export import export
from halfbyte._plan import make_plan

KL = {"algorithm.kl_beta": 0.1}
CALIBRATED = {"recipe.calibration_tokens": 64}
ROUNDING = "halfbyte.rounding"
CHECKPOINT = "checkpoints/step-000004"


def factors(folder):
    return (folder / "adapter_model.safetensors").read_bytes()


def scores(policy, **options):
    policy = policy if isinstance(policy, hb.Policy) else hb.Policy.load(policy, device="cpu", **options)
    return policy.score(["Question 1:"], [list(range(20))])[0].tobytes()


def exported(model, format, out, **settings):
    config = load_config(None, {"model": model, "max_tokens": 4, "device": "cpu"}, settings)
    return export(config, format, out, limit=0, shard_bytes=10**9)


def take_step(learner):
    learner.backward(["Question 1:"], [[1, 2, 3]], [[1.0, 1.0, 1.0]])
    learner.step(1e-2)
    return learner


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    out = tmp_path_factory.mktemp("lora") / "run"
    train(tiny_model, out, lora=4, set=KL)
    return out


@pytest.fixture(scope="module")
def calibrated_run(tiny_model, tmp_path_factory):
    out = tmp_path_factory.mktemp("lora") / "calibrated"
    train(tiny_model, out, lora=4, set=CALIBRATED)
    return out


@pytest.mark.parametrize("recipe", ["nvfp4", "nvfp4-baseline", "mxfp8", "bf16"])
def test_a_run_checks_every_token_and_leaves_the_starting_policy(tiny_model, tmp_path, device, recipe):
    rows = train(tiny_model, tmp_path, lora=4, recipe=recipe, device=device, steps=2, set=KL)
    assert all(row["tokens_checked"] == row["tokens"] and row["logprob_diff_max"] == 0 for row in rows)
    assert rows[0]["kl"] == 0 < rows[1]["kl"]


def test_a_run_saves_the_adapter_alone(run, tiny_model):
    assert not (run / "model/config.json").exists() and not (run / "model/model.safetensors").exists()
    assert all(
        ".lora_" in name for name in json.loads((run / CHECKPOINT / "manifest.json").read_text())["tensors"]
    )
    assert scores(run / "model") == scores(run / CHECKPOINT) != scores(tiny_model)


def test_a_killed_run_resumes_to_the_same_bytes(run, tiny_model, tmp_path):
    data = support.write_rows(tmp_path / "prompts.jsonl", PROMPTS)
    flags = [
        "--model",
        tiny_model,
        "--data",
        data,
        "--lora=4",
        "--save-every=1",
        "--set=algorithm.kl_beta=0.1",
    ]
    arguments = ["train", *flags, *support.SMALL_FLAGS, "--reward", support.LOW_TOKENS, "--out", "run"]
    assert command(tmp_path, *arguments, prepare=die_before_third_checkpoint).returncode == -9
    assert (tmp_path / "run/checkpoints/step-000002").exists()
    rows = train(tiny_model, tmp_path / "run", resume=True)
    assert factors(tmp_path / "run/model") == factors(run / "model")
    assert [row["kl"] for row in rows] == [row["kl"] for row in support.read_rows(run / "metrics.jsonl")]


def die_before_third_checkpoint():
    import os
    import sys

    def hook(event, arguments):
        if event == "os.mkdir" and ".step-000003." in str(arguments[0]):
            os.kill(os.getpid(), 9)

    sys.addaudithook(hook)


def test_a_run_from_an_adapter_takes_that_for_its_reference(run, tmp_path):
    rows = train(run / "model", tmp_path / "whole", set=KL)
    assert rows[0]["kl"] == 0 < rows[1]["kl"]
    train(run / "model", tmp_path / "halves", steps=2, set=KL)
    assert untimed(train(run / "model", tmp_path / "halves", resume=True)) == untimed(rows)
    with pytest.raises(hb.InputError, match=r"lora\.rank cannot change"):
        train(run / "model", tmp_path / "other", lora=8)


def test_the_usual_alpha_cannot_replace_an_adapters_own(tiny_model, tmp_path):
    train(tiny_model, tmp_path / "run", lora=4, steps=1, set=["lora.alpha=8"])
    train(tmp_path / "run" / "model", tmp_path / "same", steps=1, set=["lora.alpha=8"])
    with pytest.raises(hb.InputError, match=r"lora\.alpha cannot change"):
        train(tmp_path / "run" / "model", tmp_path / "other", set=["lora.alpha=32"])


def test_a_changed_base_is_noticed_and_a_moved_one_can_be_named(tiny_model, tmp_path, caplog):
    base, out = shutil.copytree(tiny_model, tmp_path / "base"), tmp_path / "run"
    train(base, out, lora=4, steps=1)
    expected, on_it = scores(out / "model"), {"lora.adapter": str(out / "model")}
    moved = base.rename(tmp_path / "moved")
    with pytest.raises(hb.InputError, match="is not there; give the base as --model"):
        scores(out / "model")
    assert scores(moved, set=on_it) == expected and "another policy" not in caplog.text

    support.make_model(base.mkdir() or base, initializer_range=0.11)
    with pytest.raises(hb.InputError, match="weights have changed"):
        scores(out / "model")
    with pytest.raises(hb.InputError, match="base's weights are others now"):
        train(base, out, resume=True)
    assert scores(base.rename(tmp_path / "other"), set=on_it) != expected and "another policy" in caplog.text
    assert len(train(moved, out, resume=True, steps=2)) == 2


def test_an_edited_config_of_the_base_is_noticed(tiny_model, tmp_path, caplog):
    path = shutil.copytree(tiny_model, tmp_path / "base") / "config.json"
    adapter, config = support.make_adapter(path.parent, tmp_path / "adapter"), json.loads(path.read_text())
    for change, is_noticed in [({"transformers_version": "9"}, False), ({"rms_norm_eps": 0.1}, True)]:
        path.write_text(json.dumps(config | change, sort_keys=True))
        scores(adapter)
        assert ("config.json of" in caplog.text) == is_noticed


@pytest.mark.parametrize("base", ["~no-such-user/model", "a/" * 5000], ids=["user", "long"])
def test_a_base_that_cannot_be_a_folder_is_refused(run, tmp_path, base):
    path = shutil.copytree(run / "model", tmp_path / "adapter") / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": base}))
    for model in (path.parent, base):
        with pytest.raises(hb.InputError, match=r"is not there|no such folder"):
            scores(model)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"targets": ["q_proj"]}, "targets has no effect without an adapter"),
        ({"alpha": 8}, "alpha has no effect without an adapter"),
        ({"rank": 4, "targets": ["experts.0"]}, r"experts\.0\.up_proj.* but not"),
        ({"rank": 4, "targets": ["experts.1"]}, r"experts\.1\.up_proj.* but not"),
        ({"rank": 4, "targets": ["up_proj"]}, "but not .*gate_proj"),
        ({"target_modules": ["q_proj"]}, r"did you mean lora\.targets"),
    ],
    ids=str,
)
def test_settings_that_would_train_something_else_are_refused(tiny_model, settings, message):
    with pytest.raises(hb.InputError, match=message):
        hb.Learner.load(tiny_model, device="cpu", set={"lora": settings})


def test_all_linear_names_the_default_targets(tiny_model):
    named, default = (
        take_step(hb.Learner.load(tiny_model, device="cpu", lora=4, set={"lora.targets": targets}))
        for targets in (["all-linear"], [])
    )
    assert scores(named) == scores(default)


def test_a_run_of_whole_weights_does_not_resume_as_an_adapter(tiny_model, tmp_path):
    train(tiny_model, tmp_path, steps=1)
    with pytest.raises(hb.InputError, match="trains every weight; leave out --lora"):
        train(tiny_model, tmp_path, resume=True, lora=4)


@pytest.mark.parametrize("recipe", ["bf16", "nvfp4"])
def test_a_damaged_rounding_stops_only_a_recipe_that_needs_it(tiny_model, tmp_path, recipe):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / ROUNDING).write_text("damaged")
    assert scores(model, recipe=recipe) == scores(tiny_model, recipe=recipe)
    with pytest.raises(hb.InputError, match=f"{ROUNDING}.*without calibration"):
        scores(model, set=CALIBRATED)


def test_a_calibrated_base_is_stored_once_and_never_calibrated_again(
    calibrated_run, tiny_model, tmp_path, caplog
):
    caplog.set_level(logging.INFO, "halfbyte")
    out = shutil.copytree(calibrated_run, tmp_path / "run")
    assert list(out.rglob(ROUNDING)) == [out / ROUNDING]
    expected = scores(out / "model")
    assert expected == scores(out / CHECKPOINT) == scores(out / "model", recipe="auto")
    assert expected != scores(out / "model", recipe="nvfp4")
    exported(out / CHECKPOINT, "peft", tmp_path / "exported")
    hb.Learner.load(out / "model", device="cpu").save(tmp_path / "saved")
    train(tiny_model, out, resume=True, steps=5)
    (out / ROUNDING).unlink()
    assert scores(tmp_path / "exported") == scores(tmp_path / "saved") == expected
    with pytest.raises(hb.InputError, match=ROUNDING):
        scores(out / "model")
    with pytest.raises(hb.InputError, match=ROUNDING):
        train(tiny_model, out, resume=True, steps=6)
    assert "calibrating" not in caplog.text


def test_a_saved_learner_goes_on_to_the_same_bits(tiny_model, tmp_path):
    whole = take_step(hb.Learner.load(tiny_model, device="cpu")).save(tmp_path / "whole")
    learner = take_step(hb.Learner.load(whole, device="cpu", lora=4))
    reopened = hb.Learner.load(learner.save(tmp_path / "saved"), device="cpu")
    assert scores(take_step(reopened)) == scores(take_step(learner)) != scores(tmp_path / "saved")
    with pytest.raises(hb.InputError, match="is the adapter's base"):
        learner.save(whole)


@pytest.mark.parametrize("staleness", [0, 2])
def test_a_cluster_trains_and_saves_an_adapter(run, tiny_model, tmp_path, monkeypatch, staleness):
    stand_in_for_ray(monkeypatch)
    cluster = {"ray": "local", "samplers": 2, "trainers": 2, "max_staleness": staleness}
    train(run / "model", tmp_path, steps=2, set=KL, **cluster)
    rows = train(run / "model", tmp_path, resume=True)
    assert (
        all(row["logprob_diff_max"] == 0 for row in rows if row["tokens_checked"])
        and rows[0]["tokens_checked"]
    )
    assert scores(tmp_path / "model") == scores(tmp_path / CHECKPOINT) != scores(run / "model")


def test_sft_and_distillation_train_adapters(run, tiny_model, tmp_path):
    data = [{"prompt": "Question:", "completion": "yes"}]
    rows = support.supervise("sft", tiny_model, tmp_path / "sft", data=data, lora=4, steps=3, prompts=1)
    assert rows[0]["lr"] == 2e-4 and rows[-1]["loss"] < rows[0]["loss"]
    small = {"data": PROMPTS, "steps": 1, "prompts": 2, "max_tokens": 4, "recipe": "fp32"}
    (same,), (other,) = (
        support.supervise("distill", run / "model", tmp_path / name, teacher=teacher, **small)
        for name, teacher in (("same", run / "model"), ("other", tiny_model))
    )
    assert same["loss"] < 1e-6 < 1e-3 < other["loss"]


def test_exports_say_how_far_they_are_from_the_policy(run, tiny_model, tmp_path):
    peft = exported(run / CHECKPOINT, "peft", tmp_path / "peft")
    assert factors(tmp_path / "peft") == factors(run / "model")
    assert peft["base"] == str(tiny_model) and peft["kl"]["bf16"]["mean"] > 0
    merged = exported(run / "model", "modelopt", tmp_path / "modelopt")
    assert merged["kl"]["merged"]["mean"] > 0
    exported(run / "model", "hf", tmp_path / "hf")
    assert scores(tmp_path / "hf") == scores(tmp_path / "modelopt") != scores(tiny_model)
    with pytest.raises(hb.InputError, match="is a whole model"):
        exported(tiny_model, "peft", tmp_path / "none")


def test_a_base_too_large_in_bf16_is_measured_a_layer_at_a_time(run, tmp_path):
    config = load_config(None, {"model": run / "model", "device": "cpu"})
    least = {"engine.kv_tokens": 1024, "engine.max_sequences": 32, "engine.prefill_tokens": 32}
    config = config.with_native("engine", **{key.split(".")[1]: value for key, value in least.items()})
    cap = make_plan(config, None, None, 1024, training=False)["device_bytes"] / 2**30 * 1.001
    with pytest.raises(hb.InputError, match="short of memory"):
        scores(run / "model", recipe="bf16", set=least | {"engine.device_memory_gib": cap})
    whole = exported(run / "model", "peft", tmp_path / "whole")
    streamed = exported(
        run / "model", "peft", tmp_path / "streamed", **least, **{"engine.device_memory_gib": cap}
    )
    assert streamed["kl"]["bf16"]["mean"] == pytest.approx(whole["kl"]["bf16"]["mean"], rel=0.25)


@pytest.mark.parametrize("format", ["modelopt", "compressed-tensors"])
def test_a_quantized_base_with_8_bit_modules_is_the_same_policy(tiny_model, tmp_path, format):
    recipe = {"recipe.eight_bit": ["self_attn"], "recipe.activation_scope": "none"}
    exported(tiny_model, format, tmp_path / "base", **recipe)
    assert scores(tmp_path / "base") == scores(tiny_model, set=recipe)
    on_codes = take_step(hb.Learner.load(tmp_path / "base", device="cpu", lora=4))
    assert scores(on_codes.save(tmp_path / "saved")) == scores(on_codes)
    assert scores(on_codes) == scores(
        take_step(hb.Learner.load(tiny_model, device="cpu", lora=4, set=recipe))
    )


@pytest.mark.parametrize("name", ["eval", "audit"])
def test_commands_take_an_adapter_for_the_model(run, tiny_model, tmp_path, name):
    data = support.write_rows(tmp_path / "prompts.jsonl", PROMPTS[:4])
    flags = ["--data", data, "--max-tokens=4", "--device=cpu", "--json"]
    flags += (
        ["--reward", support.LOW_TOKENS] if name == "eval" else ["--set", 'recipe.eight_bit=["self_attn"]']
    )
    result = halfbyte(name, "--model", run / "model", *flags, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["tokens" if name == "audit" else "prompts"] > 0


def dense_qwen3(layers, hidden, width, heads):
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": width}
    kind = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3"}
    return QWEN3_30B_A3B | kind | sizes | {"num_attention_heads": heads, "num_key_value_heads": 8}


@pytest.mark.parametrize(
    ("shape", "gib"),
    [(QWEN3_30B_A3B, 23.5), (dense_qwen3(64, 5120, 25600, 64), 31), (dense_qwen3(36, 4096, 12288, 32), 11.5)],
    ids=["30B-A3B", "32B", "8B"],
)
def test_auto_fits_large_models_on_small_cards(tmp_path, shape, gib):
    (tmp_path / "config.json").write_text(json.dumps(shape))

    def plan(gib, **flags):
        config = load_config(None, {"model": tmp_path, "prompts": 8, "max_tokens": 3936, **flags}, KL)
        return make_plan(config, gib, 32, 160, training=True)

    with pytest.raises(hb.InputError, match="would fit with --lora 8 --recipe auto"):
        plan(gib)
    with pytest.raises(hb.InputError, match="would not fit with --lora either"):
        plan(gib / 2)
    assert plan(gib, lora=8, recipe="auto")["quantized_to_fit"]
    assert not plan(2 * gib, lora=8, recipe="auto")["quantized_to_fit"]


def test_auto_goes_without_a_rounding_that_whole_weights_have_no_room_for(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_30B_A3B | {"num_hidden_layers": 6}))

    def is_calibrated(device_gib):
        config = load_config(None, {"model": tmp_path, "recipe": "auto"})
        lines = make_plan(config, device_gib, 20, 160, training=True)["lines"]
        return any(line["name"] == "calibrated rounding" for line in lines)

    assert is_calibrated(26) and not is_calibrated(20)


def test_auto_says_what_fitting_costs_and_a_resume_keeps_it(tmp_path):
    # Deep and with long rollouts, so that training takes more memory than calibrating one layer does.
    shape = {"num_hidden_layers": 12, "max_position_embeddings": 4096}
    model, out = support.make_model(tmp_path / "deep", **shape), tmp_path / "run"
    flags = support.SMALL_RUN | {"lora": 4, "recipe": "auto", "max_tokens": 4000, "steps": 1, "group": 2}
    settings = CALIBRATED | {"sampling.stop_token_ids": list(range(64))}

    def planned(gib):
        config = load_config(None, {"model": model, **flags}, settings | {"engine.device_memory_gib": gib})
        return make_plan(config, None, None, 13, training=True)

    too_little, enough = 0, 1
    for _ in range(18):
        gib = (too_little + enough) / 2
        try:
            planned(gib)
            enough = gib
        except hb.InputError:
            too_little = gib
    train(model, out, **flags, set=settings | {"engine.device_memory_gib": enough})
    record = json.loads((out / "precision.json").read_text())
    assert record["kl_on_a_larger_card"] < record["kl_from_bf16"]
    assert record["quantized_to_fit"] == planned(enough)["quantized_to_fit"]
    assert record["settings"]["keep_last_layers"] == 0
    train(model, out, **flags | {"steps": 2}, resume=True, set={"engine.device_memory_gib": 0})
    assert json.loads((out / "precision.json").read_text()) == record
