"""Calibrated rounding, and `--recipe auto`. The models here have random weights."""

import json
import logging
import shutil
import signal
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from commands import command, halfbyte
from support import LOW_TOKENS, PROMPTS, make_model, read_rows, train, untimed, weights, write_rows

import halfbyte as hb
from halfbyte import _calibration, _core
from halfbyte._config import load_config
from halfbyte._export import export
from halfbyte._model import ModelFiles

FITTED = {"recipe.preset": "nvfp4-a16", "recipe.calibration_tokens": 2048}
TEXTS = [row["prompt"] for row in PROMPTS]
SCORED = [[1, 2, 3], [9]], [list(range(40, 90)), [7, 7, 7]]


def calibrate(model, settings, prompts=TEXTS, measure=True):
    config = load_config(None, {"model": model, "max_tokens": 32}, {"engine.device": "cpu"} | settings)
    files = ModelFiles.find(config)
    return files.calibrated(config, files.tokenizer.encode_prompts(prompts), measure=measure)


def bits(model, **options):
    return b"".join(row.tobytes() for row in hb.Policy.load(model, **options).score(*SCORED))


def rounding_of(files, folder):
    folder.mkdir()
    files.rounding.save(folder)
    return (folder / _core.ROUNDING_FILE).read_bytes()


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory, device):
    out = tmp_path_factory.mktemp("calibrated") / "run"
    rows = train(tiny_model, out, device=device, save_every=2, set=FITTED | {"run.keep_checkpoints": 9})
    return out, rows


@pytest.mark.parametrize("more", [{}, {"recipe.quantize_attention": True, "recipe.keep_last_layers": 0}])
def test_calibration_brings_the_policy_nearer_to_bf16(tiny_model, device, more):
    def kl(tokens):
        settings = FITTED | more | {"recipe.calibration_tokens": tokens, "engine.device": device}
        return calibrate(tiny_model, settings)[1].precision["kl_from_bf16"]

    assert 0 < kl(4096) < 0.8 * kl(0)


def test_the_reported_kl_is_the_policys(tiny_model, device):
    config, files = calibrate(tiny_model, FITTED | {"engine.device": device})
    engine, plain = files.open_engine(config, training=False), hb.Policy.load(tiny_model, "bf16", device)
    drawn = plain.generate(TEXTS * 8, max_tokens=32)
    ours = engine.score(files.tokenizer.encode_prompts(TEXTS * 8), [each.tokens for each in drawn])
    log_ratios = np.concatenate(ours) - np.concatenate([each.logprobs for each in drawn])
    assert np.mean(np.expm1(log_ratios) - log_ratios) == pytest.approx(
        files.precision["kl_from_bf16"], rel=0.2
    )


def test_a_rounding_depends_on_no_seed_thread_count_or_draft(tiny_model, device, tmp_path):
    others = {"rl.seed": 5, "engine.threads": 3, "engine.max_sequences": 7}
    first, second = (
        calibrate(tiny_model, FITTED | {"engine.device": device} | more)[1] for more in ({}, others)
    )
    assert rounding_of(first, tmp_path / "a") == rounding_of(second, tmp_path / "b")


def test_one_token_is_enough_though_most_experts_see_nothing(tmp_path, device):
    model = make_model(tmp_path, num_experts=64, num_experts_per_tok=1)
    kl = [
        calibrate(model, FITTED | {"recipe.calibration_tokens": tokens, "engine.device": device}, ["a"])[
            1
        ].precision["kl_from_bf16"]
        for tokens in (1, 0)
    ]
    assert kl[0] < 1.2 * kl[1]


def test_the_rounding_is_fitted_to_all_of_a_sorted_file(tiny_model, tmp_path):
    sums = [f"{number} + {number} =" for number in range(300)]
    first, second = (
        calibrate(tiny_model, FITTED, sums + [f"{word} {number}" for number in range(300)])[1]
        for word in ("Spell", "Count")
    )
    assert rounding_of(first, tmp_path / "a") != rounding_of(second, tmp_path / "b")


@pytest.mark.parametrize(("preset", "rollouts"), [("nvfp4", 21), ("auto", 82)])
def test_measuring_spends_a_bounded_number_of_tokens_on_prompts(tiny_model, preset, rollouts):
    prompts = [f"{number:03} " * 100 for number in range(40)]
    _, files = calibrate(tiny_model, {"recipe.preset": preset, "sampling.max_tokens": 1}, prompts)
    assert files.precision["tokens"] == rollouts  # Of 400 tokens each, to make 8 x 1,024 or 8 x 4,096.


def test_a_run_keeps_a_gap_of_zero_and_records_what_it_measured(run):
    out, rows = run
    assert {row["logprob_diff_max"] for row in rows} == {0}
    summary, record = (json.loads((out / name).read_text()) for name in ("summary.json", "precision.json"))
    assert summary["kl_from_bf16"] == record["kl_from_bf16"] > 0
    assert record["recipe"] == "calibrated nvfp4-a16"
    assert json.loads((out / "model" / "halfbyte.json").read_text())["format_version"] == 2


def test_the_model_its_checkpoint_and_every_export_have_the_same_bits(run, device, tmp_path):
    model = run[0] / "model"
    expected = bits(model, device=device)
    assert bits(run[0] / "checkpoints" / "step-000004", device=device) == expected
    assert bits(model, recipe="auto", device=device) == expected
    for layout in ("hf", "modelopt", "compressed-tensors"):
        config = load_config(None, {"model": model, "device": device})
        export(config, layout, tmp_path / layout, limit=0, shard_bytes=10**9)
        assert bits(tmp_path / layout, device=device) == expected, layout


def test_dropping_a_rounding_is_never_silent(run, tiny_model, device, tmp_path, caplog):
    train(tiny_model, tmp_path / "lora", steps=1, lora=2, device=device, set=FITTED)
    for model in (run[0] / "model", tmp_path / "lora" / "model"):
        caplog.clear()
        own = bits(model, device=device)
        assert "another policy" not in caplog.text
        assert bits(model, recipe="nvfp4-a16", device=device) != own
        assert "saved under calibrated nvfp4-a16" in caplog.text

    model = run[0] / "model"
    for step, layout in enumerate(("hf", "modelopt", "hf")):
        config = load_config(None, {"model": model, "device": device})
        model = tmp_path / str(step)
        warnings = export(config, layout, model, limit=0, shard_bytes=10**9)["warnings"]
        assert any("other codes" in warning for warning in warnings) == (step == 2)


@pytest.mark.parametrize(
    "more",
    [
        {"recipe.quantize_attention": True},
        {"recipe.eight_bit": ["layers.0.*.experts"]},
        {"recipe.kv_format": "int8"},
    ],
    ids=str,
)
def test_auto_gives_a_calibrated_model_its_own_bits(tiny_model, tmp_path, more):
    train(tiny_model, tmp_path / "run", steps=1, set=FITTED | more)
    model, exported = tmp_path / "run" / "model", tmp_path / "export"
    export(
        load_config(None, {"model": model, "device": "cpu"}), "modelopt", exported, limit=0, shard_bytes=10**9
    )
    expected = bits(model, device="cpu")
    assert bits(model, recipe="auto", device="cpu") == bits(exported, recipe="auto", device="cpu") == expected


@pytest.mark.parametrize("lean", [False, True])
def test_the_trained_policy_is_what_reloads(tiny_model, device, tmp_path, lean):
    toggles = {f"optimizer.lean_{name}": "on" for name in ("gradients", "masters") if lean}
    config, files = calibrate(
        tiny_model, FITTED | toggles | {"engine.device": device, "engine.offload": "on" if lean else "off"}
    )
    engine = files.open_engine(config, training=True)
    before = np.concatenate(engine.score(*SCORED))
    np.testing.assert_equal(np.concatenate(files.open_engine(config, training=False).score(*SCORED)), before)
    engine.supervise(*SCORED, 1e-3)
    engine.save_model(tmp_path)
    after = np.concatenate(engine.score(*SCORED))
    assert after.mean() > before.mean()
    assert bits(tmp_path, device=device) == after.tobytes()


def test_the_saved_weights_are_still_the_users_own(tiny_model, tmp_path):
    export(
        load_config(None, {"model": tiny_model, "device": "cpu"}, FITTED),
        "hf",
        tmp_path / "out",
        limit=0,
        shard_bytes=10**9,
    )
    assert (tmp_path / "out" / "model.safetensors").read_bytes() == (
        tiny_model / "model.safetensors"
    ).read_bytes()


def test_a_resumed_run_has_the_same_bytes_and_does_not_calibrate_again(
    run, tiny_model, device, tmp_path, caplog
):
    train(tiny_model, tmp_path, device=device, steps=2, set=FITTED)
    caplog.clear()
    with caplog.at_level(logging.INFO, "halfbyte"):
        rows = train(tiny_model, tmp_path, device=device, resume=True, set=FITTED)
    assert weights(tmp_path) == weights(run[0])
    assert untimed(rows) == untimed(run[1])
    assert "calibrating" not in caplog.text


@pytest.mark.parametrize(("size", "choice"), [(0.02, "nvfp4"), (0.3, "calibrated nvfp4-a16")])
def test_auto_takes_the_first_recipe_that_is_near_enough_or_else_the_nearest(tmp_path, size, choice, caplog):
    model = make_model(tmp_path / "model", initializer_range=size)
    with caplog.at_level(logging.INFO, "halfbyte"):
        train(model, tmp_path / "run", recipe="auto", steps=1)
    record = json.loads((tmp_path / "run" / "precision.json").read_text())
    assert [row["recipe"] for row in record["measured"]] == [
        "nvfp4",
        "calibrated nvfp4",
        "calibrated nvfp4-a16",
    ]
    assert record["recipe"] == choice
    assert f"auto chose {choice}" in caplog.text
    assert ("What would help" in caplog.text) == (record["kl_from_bf16"] >= 0.02) == (size == 0.3)
    assert (tmp_path / "run" / "model" / _core.ROUNDING_FILE).exists() == (size == 0.3)

    caplog.clear()
    with caplog.at_level(logging.INFO, "halfbyte"):
        train(model, tmp_path / "run", recipe="auto", steps=2, resume=True)
    assert "auto chose" not in caplog.text and "does not choose again" in caplog.text
    assert len(read_rows(tmp_path / "run" / "metrics.jsonl")) == 2


@pytest.mark.parametrize(
    "changes",
    [{}, {"sampling.max_tokens": 9}, {"recipe.kv_format": "int8"}, {"recipe.activation_scope": "token"}],
    ids=str,
)
def test_a_resumed_run_keeps_its_rounding_whatever_else_changes(tiny_model, tmp_path, changes):
    settings, path = FITTED | {"recipe.calibration_tokens": -1}, tmp_path / "model" / _core.ROUNDING_FILE
    train(tiny_model, tmp_path, steps=1, set=settings)
    before = path.read_bytes()
    record = json.loads((tmp_path / "precision.json").read_text())
    (tmp_path / "precision.json").write_text(json.dumps(record | {"kl_from_bf16": "edited"}))
    train(tiny_model, tmp_path, steps=2, resume=True, set=settings | changes)
    assert path.read_bytes() == before


@pytest.mark.parametrize("lora", [0, 2])
def test_a_resume_that_changes_the_recipe_measures_it_and_fits_nothing(tiny_model, tmp_path, caplog, lora):
    def kl():
        return json.loads((tmp_path / "precision.json").read_text())["kl_from_bf16"]

    train(tiny_model, tmp_path, steps=1, lora=lora, set=FITTED)
    before = kl()
    caplog.clear()
    with caplog.at_level(logging.INFO, "halfbyte"):
        train(tiny_model, tmp_path, steps=2, resume=True, recipe="nvfp4-a16")
        assert kl() == before
        train(tiny_model, tmp_path, steps=3, resume=True, set={"recipe.activation_scope": "token"})
    assert kl() > 1.2 * before
    assert "calibrating" not in caplog.text


def test_an_adapter_cannot_resume_on_another_rounding(tiny_model, tmp_path):
    train(tiny_model, tmp_path, steps=1, lora=2, set=FITTED)
    with pytest.raises(hb.InputError, match=r"another recipe\.quantize_attention: an adapter is bound"):
        train(tiny_model, tmp_path, steps=2, resume=True, set={"recipe.quantize_attention": True})


def test_the_advice_names_the_cache_where_only_that_is_rounded(tmp_path, caplog):
    calibrate(
        make_model(tmp_path, initializer_range=1.0), {"recipe.preset": "bf16", "recipe.kv_format": "int8"}
    )
    assert "What would help: recipe.kv_format=bf16" in caplog.text


def stop_while_calibrating(scratch, number):
    tempfile.tempdir = str(scratch)
    _calibration._run = lambda *_: signal.raise_signal(number)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_leaves_no_scratch_folder(tiny_model, tmp_path, number):
    (scratch := tmp_path / "scratch").mkdir()
    flags = ["--model", tiny_model, "--recipe=auto", "--format=hf", "--device=cpu", "--out=out"]
    result = command(tmp_path, "export", *flags, prepare=partial(stop_while_calibrating, scratch, number))
    assert result.returncode == -number
    assert not list(scratch.iterdir())


def test_auto_keeps_the_rest_of_the_recipe_on_a_model_that_has_chosen(run, tmp_path):
    export(
        load_config(None, {"model": run[0] / "model", "device": "cpu"}),
        "modelopt",
        tmp_path / "out",
        limit=0,
        shard_bytes=10**9,
    )
    for model in (run[0] / "model", tmp_path / "out"):
        recipe = calibrate(model, {"recipe.preset": "auto", "recipe.kv_format": "int8"})[0].native["recipe"]
        assert (recipe["preset"], recipe["kv_format"]) == ("nvfp4-a16", "int8")


def test_a_bad_prompt_is_named_by_its_row_before_anything_is_measured(tiny_model, tmp_path, caplog):
    data = [{"prompt": [1, 2, 9999 if row == 9 else 3]} for row in range(12)]
    with caplog.at_level(logging.INFO, "halfbyte"), pytest.raises(hb.InputError, match=r"row 10.*9999"):
        train(tiny_model, tmp_path, data=data, recipe="auto")
    assert "calibrating" not in caplog.text


def test_eval_names_its_recipe_and_can_show_bf16_beside_it(tiny_model, tmp_path):
    flags = [
        "eval",
        "--model",
        tiny_model,
        "--data",
        write_rows(tmp_path / "rows.jsonl", PROMPTS),
        "--reward",
        LOW_TOKENS,
        "--max-tokens=8",
        "--device=cpu",
    ]
    printed = halfbyte(*flags, "--compare", "--out", tmp_path / "both").stdout
    both = json.loads((tmp_path / "both" / "summary.json").read_text())
    plain = json.loads(halfbyte(*flags, "--recipe=bf16", "--json", "--out", tmp_path / "plain").stdout)
    assert (
        f"nvfp4, {both['kl_from_bf16']:.3f} nats" in printed and f"in BF16 {plain['reward']:.3f}" in printed
    )
    ours, beside, alone = (Path(each["completions"]).read_text() for each in (both, both["bf16"], plain))
    assert ours != beside == alone


def test_without_prompts_the_model_writes_its_own_text(tiny_model, caplog):
    with caplog.at_level(logging.INFO, "halfbyte"):
        policy = hb.Policy.load(tiny_model, device="cpu", set=FITTED)
    assert "unprompted" in caplog.text
    assert "calibrated nvfp4-a16" in repr(policy)


def test_the_plan_counts_the_rounding(tiny_model):
    config, files = calibrate(tiny_model, FITTED)
    lines = files.open_engine(config, training=True).plan["lines"]
    (planned,) = (line["bytes"] for line in lines if line["name"] == "calibrated rounding")
    files.rounding.save(tiny_model.parent)
    assert planned == pytest.approx((tiny_model.parent / _core.ROUNDING_FILE).stat().st_size, rel=0.02)


def test_a_damaged_rounding_is_refused_and_a_lost_one_is_named(run, tmp_path, caplog):
    model = shutil.copytree(run[0] / "model", tmp_path / "model")
    path = model / _core.ROUNDING_FILE
    whole = path.read_bytes()
    for damaged in (whole[:-100], whole[:-2000] + b"\xff" * 2000):
        path.write_bytes(damaged)
        with pytest.raises(hb.InputError, match=_core.ROUNDING_FILE):
            hb.Policy.load(model)
    path.unlink()
    hb.Policy.load(model)
    assert f"{_core.ROUNDING_FILE} is missing" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"recipe.preset": "mxfp8", "recipe.calibration_tokens": 64}, "NVFP4 weights"),
        (FITTED | {"recipe.weight_blocks": "16x16"}, "1x16"),
        ({"recipe.preset": "auto", "recipe.format": "bf16"}, "among NVFP4"),
        (FITTED | {"recipe.calibration_tokens": -2}, "calibration_tokens"),
    ],
)
def test_what_cannot_be_calibrated_is_refused(tiny_model, settings, message):
    with pytest.raises(hb.InputError, match=message):
        calibrate(tiny_model, settings)
