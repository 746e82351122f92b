"""`halfbyte simulate`: against the real loop, against the benchmarks' figures, and as a command."""

import json
import subprocess
import sys
import tomllib
from itertools import pairwise
from pathlib import Path

import pytest
from commands import halfbyte
from support import open_engine

import halfbyte as hb
from halfbyte import _core
from halfbyte._bench.model import QWEN3_30B_A3B
from halfbyte._simulate.controls import _OTHER_MODELS
from halfbyte._simulate.study import Study


def simulate(settings=None, layers=None, **setup):
    study = Study.build([settings or {}], {"card": "h100", **setup}, layers)
    return study.report(study.scenario().simulate())


def column(rows, name):
    return [row[name] for row in rows]


def rises(values):
    return all(low < high for low, high in pairwise(values))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"rl.max_staleness": 1},
        {"rl.max_staleness": 6, "rl.seed": 7},
        {"rl.max_staleness": 4, "rl.sync_every": 3},
        {"rl.max_staleness": 1, "rl.at_bound": "drop"},
    ],
)
def test_one_device_follows_the_real_loop(tiny_model, changes):
    """Which tokens a step trains, and how stale they are, does not depend on the clock."""
    settings = {"rl.steps": 10, "rl.prompts": 3, "rl.group": 2, "rl.probe_every": 0, "engine.threads": 1}
    settings |= {"sampling.max_tokens": 56, "sampling.ignore_eos": True, "engine.max_sequences": 8, **changes}
    settings["engine.kv_tokens"] = 4096  # The simulator does not count single pages.
    real = _core.bench_loop(open_engine(tiny_model, settings, training=True), 4, 16, 0.9, 10)
    result = simulate(
        settings | {"model.path": tiny_model}, samplers=0, prompt_tokens=4, median_length=16, sigma=0.9
    )
    assert column(result["history"], "tokens") == column(real, "tokens")
    assert column(result["history"], "staleness_mean") == pytest.approx(
        column(real, "staleness_mean"), abs=0.1
    )
    assert result["staleness_max"] == max(column(real, "staleness_max"))
    assert result["groups_dropped"] == sum(column(real, "groups_dropped"))
    assert result["utilization"] == pytest.approx(1, abs=0.01)


def first_step(sequences, prompt, length, settings=None, **setup):
    batch = {"rl.steps": 1, "rl.prompts": sequences, "rl.group": 1, **(settings or {})}
    setup = {"samplers": 1, "prompt_tokens": prompt, "median_length": length, "sigma": 0, **setup}
    return simulate(batch, **setup)["history"][0]


@pytest.mark.parametrize(
    ("batch", "context", "milliseconds"),
    [(1, 1024, 2.59), (64, 1024, 12.3), (256, 1024, 22.1), (32, 8192, 18.5)],
)
def test_decode_costs_fit_the_h100s_figures(batch, context, milliseconds):
    short, long = (first_step(batch, context, length)["start"] for length in (1, 2))
    assert 1e3 * (long - short) == pytest.approx(milliseconds, rel=0.05)


def test_prefill_and_training_costs_fit_the_h100s_figures():
    assert 256 * 1024 / first_step(256, 1024, 1)["start"] == pytest.approx(63_000, rel=0.1)
    settings = {"engine.recompute": "off", "engine.micro_batch_tokens": 8192, "engine.offload": "on"}
    one, two = (first_step(count, 1, 8192, settings, layers=8, trainers=1) for count in (1, 2))
    seconds = (two["trained"] - two["start"]) - (one["trained"] - one["start"])
    assert 8192 / seconds == pytest.approx(58_500, rel=0.05)


def test_only_cards_with_fp4_units_compute_faster():
    def gain(card):
        settings = [{"recipe.preset": recipe, "engine.recompute": "on"} for recipe in ("bf16", "nvfp4")]
        plain, small = (first_step(64, 1, 8192, one, layers=4, trainers=1, card=card) for one in settings)
        return (plain["trained"] - plain["start"]) / (small["trained"] - small["start"])

    assert gain("h100") == pytest.approx(1, abs=0.01) and gain("h200") == pytest.approx(1, abs=0.01)
    assert rises([1.02, gain("b200"), gain("b300")])
    assert [simulate(card=card)["projected"] for card in ("h100", "h200", "rubin")] == [False, True, True]


@pytest.mark.parametrize("at_bound", ["wait", "drop"])
@pytest.mark.parametrize(("samplers", "bound", "sync_every"), [(1, 0, 1), (3, 2, 3), (40, 5, 2), (0, 3, 2)])
def test_a_tight_cache_preempts_but_keeps_the_bound(samplers, bound, sync_every, at_bound):
    settings = {
        "rl.steps": 20,
        "rl.max_staleness": bound,
        "rl.sync_every": sync_every,
        "rl.at_bound": at_bound,
    }
    tight_cache = {"engine.kv_tokens": 16384, "rl.kv_on_update": "recompute"}
    roomy, tight = (simulate(settings | more, 2, samplers=samplers) for more in ({}, tight_cache))
    assert roomy["preemptions"] == 0 < tight["preemptions"] and roomy["seconds"] < tight["seconds"]
    for result in (roomy, tight):
        assert result["steps"] == 20 and min(bound, 1) <= result["staleness_max"] <= bound
        assert min(column(result["history"], "staleness_mean")) >= 0 and result["sampler_utilization"] <= 1
        assert all(a["end"] <= b["start"] for a, b in pairwise(result["history"]))


def test_asynchrony_and_low_precision_buy_speed_until_reward_collapses():
    by_bound = [simulate({"rl.max_staleness": bound}) for bound in (0, 1, 2, 16)]
    presets = ("bf16", "mxfp8", "nvfp4", "nvfp4-baseline")
    by_recipe = [simulate({"recipe.preset": preset, "rl.max_staleness": 2}) for preset in presets]
    assert rises(column(by_bound[:3], "speedup")) and rises(column(by_bound[:3], "utilization"))
    assert rises(column(by_recipe[:3], "speedup")) and simulate({"recipe.preset": "bf16"})["speedup"] == 1
    assert rises(column(by_bound, "drift")) and rises(column(by_recipe, "drift"))
    steady, collapsed = by_bound[2], by_bound[3]
    assert steady["stable"] and not collapsed["stable"]
    assert collapsed["reward"] < 0.1 < 0.6 < steady["reward"]
    assert collapsed["gradient_spikes"] > steady["gradient_spikes"]


@pytest.mark.parametrize(
    "stabilizer",
    [
        {"recipe.backward": "dequantized"},
        {"recipe.four_over_six": True},
        {"recipe.keep_last_fraction": 0.15},
        {"recipe.quantize_shared_experts": False},
    ],
)
def test_each_stabilizer_wins_margin_back(stabilizer, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(_OTHER_MODELS["Qwen1.5-MoE-A2.7B"]))
    baseline = {"model.path": tmp_path, "recipe.preset": "nvfp4-baseline"}
    assert simulate(baseline | stabilizer)["drift"] < simulate(baseline)["drift"] - 0.02


def test_replaying_weights_costs_a_pass_for_each_version_of_a_rollout():
    def speed(bound, settings):
        return simulate({"rl.max_staleness": bound, "rl.steps": 10} | settings, samplers=0, layers=4)[
            "tokens_per_second"
        ]

    replay, recompute = {"algorithm.replay_weights": True}, {"rl.kv_on_update": "recompute"}
    assert rises([speed(4, replay), speed(4, recompute), speed(4, {})])
    assert speed(0, replay) == speed(0, {})


def test_a_seed_decides_everything():
    first, again, other = (simulate({"rl.seed": seed, "rl.max_staleness": 3}) for seed in (1, 1, 2))
    assert first == again and first["seconds"] != other["seconds"]


def test_a_thousand_samplers_over_a_thousand_steps():
    result = json.loads(
        halfbyte("simulate", "--samplers=1000", "--steps=1000", "--max-staleness=2", "--json").stdout
    )
    assert result["steps"] == len(result["history"]) == 1000 and result["stable"] is True
    assert result["speedup"] > 1 and result["utilization"] < 0.2 and 1 < result["staleness_mean"] <= 2
    assert isinstance(result["gradient_spikes"], int) and 0 < result["drift"] < 1


def test_calibration_and_wide_activations_lower_the_mismatch():
    calibrated = {"recipe.calibration_tokens": -1}
    recipes = [{"recipe.preset": "nvfp4-a16"} | calibrated, {"recipe.preset": "nvfp4-a16"}, calibrated, {}]
    mismatches = [simulate(recipe)["quantization_mismatch"] for recipe in recipes]
    assert rises(mismatches)
    assert simulate({"recipe.preset": "auto"})["quantization_mismatch"] == mismatches[0]


def test_search_prints_a_run_config_that_nothing_stable_beats(tmp_path):
    printed = halfbyte("simulate", "--search", "--prompts=16", "--steps=40").stdout
    config = tomllib.loads(printed)
    assert config["rl"]["prompts"] == 16 and config["rl"]["max_staleness"] > 0
    del config["model"]  # It would be fetched from the hub.
    flat = {f"{name}.{key}": value for name in ("recipe", "rl") for key, value in config[name].items()}
    best = simulate(flat, card="h200")
    assert best["stable"] and f"{best['speedup']:.2f}x synchronous BF16" in printed
    for preset in ("bf16", "nvfp4", "nvfp4-baseline"):
        for bound in (1, 3, 8):
            changes = {"recipe.preset": preset, "rl.max_staleness": bound, "rl.sync_every": 1}
            rival = simulate(flat | changes, card="h200")
            assert not rival["stable"] or 0.99 * rival["speedup"] <= best["speedup"]

    pinned = json.loads(halfbyte("simulate", "--search", "--recipe=bf16", "--steps=10", "--json").stdout)
    assert pinned["recipe"] == tomllib.loads(pinned["config"])["recipe"]["preset"] == "bf16"


def test_search_keeps_the_rest_of_a_run_file(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_30B_A3B))
    text = """
        data = {source = "prompts.jsonl", template_args = {enable_thinking = false}}
        reward = {function = ["math", "mine.py:brief"], weights = [1, 0.1]}
        eval = {source = "held-out.jsonl", temperature = 0.5}
        run = {save_every = 7}
        log = {tensorboard = true}
        optimizer = {lr = 2e-6}
        cluster = {address = "auto", samplers = 4, trainers = 8, timeout = 9}
    """
    (tmp_path / "run.toml").write_text(text)
    flags = ["--search", "--steps=3", f"--model={tmp_path / 'config.json'}"]
    result = halfbyte("simulate", tmp_path / "run.toml", *flags)
    printed = tomllib.loads(result.stdout)
    assert printed["model"] == {"path": str(tmp_path)}, result.stderr
    for name, section in tomllib.loads(text).items():
        assert printed[name] == section


@pytest.mark.parametrize(("flag", "value"), [("sync_every", 2), ("max_staleness", 1)])
def test_search_fits_what_it_varies_to_what_a_flag_pins(tmp_path, flag, value):
    (tmp_path / "run.toml").write_text("[rl]\nsync_every = 4\n")
    flags = ["--search", "--steps=3", "--json", f"--{flag.replace('_', '-')}={value}"]
    found = json.loads(halfbyte("simulate", tmp_path / "run.toml", *flags).stdout)
    assert found[flag] == value and found["sync_every"] <= found["max_staleness"] + 1


@pytest.mark.parametrize(("card", "gib"), [("h100", 79), ("h200", 139)])
def test_trainers_are_the_engines_own_where_those_fit(tmp_path, card, gib):
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_30B_A3B))
    run = tmp_path / "run.toml"
    run.write_text("[cluster]\nsamplers = 3\ntrainers = 4\n[sampling]\nmax_tokens = 8192\n")
    result = json.loads(halfbyte("simulate", run, f"--card={card}", "--steps=1", "--json").stdout)
    assert tomllib.loads(result["config"])["cluster"] == {"samplers": 3, "trainers": 4}
    memory = [f"--device-memory={gib}", "--host-memory=128", "--set=cluster.address=local"]
    plan = halfbyte("plan", run, f"--model={tmp_path}", *memory)
    assert result["shards_gradients"] == ("short of memory" in plan.stderr) == (card == "h100"), plan.stderr


def test_speedup_is_unknown_where_bf16_does_not_fit():
    printed = halfbyte("simulate", "--set=engine.device_memory_gib=56", "--steps=2").stdout
    assert "unknown, as BF16 does not fit" in printed and "illustrative" in printed


@pytest.mark.parametrize(
    ("settings", "setup", "message"),
    [
        ({}, {"samplers": -1}, "--samplers is -1; it must be from 0"),
        ({}, {"samplers": 10**30}, "--samplers is 1000"),
        ({}, {"samplers": 0, "trainers": 2}, "use one trainer"),
        ({}, {"sigma": float("nan")}, "--sigma is nan"),
        ({}, {"median_length": 0}, "--median-length is 0"),
        ({}, {"prompt_tokens": 10**6}, "--prompt-tokens is"),
        ({}, {"link": -1}, "--link is -1"),
        ({}, {"card": "v100"}, "h100"),
        ({}, {"trainers": 1, "host_memory": 1}, "short of memory"),
        ({"rl.steps": 10**9}, {}, "lower --steps"),
        ({"rl.prompts": 60_000}, {}, "rollouts, and the simulator takes at most"),
        ({"rl.sync_every": 2}, {}, "raise rl.max_staleness"),
        ({"recipe.preset": "fp32"}, {}, "CPU only"),
        ({"recipe.backward": "quantized"}, {}, "no model of a quantized backward"),
        ({"recipe.trainer_format": "bf16"}, {}, "trainer in another format"),
        ({"engine.kv_tokens": 64}, {}, "a rollout may reach 8352"),
    ],
)
def test_absurd_values_are_refused(settings, setup, message):
    with pytest.raises(hb.InputError, match=message):
        simulate(settings, **setup)


def test_the_validation_script_compares_the_timed_steps(tmp_path):
    """The saved run is made up from the simulator's own steps, so this checks only the plumbing."""
    load = {"prompt_tokens": 32, "median_length": 100, "sigma": 1.0}
    settings = {"rl.prompts": 4, "rl.group": 2, "sampling.max_tokens": 400, "engine.max_sequences": 8}
    settings |= {"rl.seed": 5, "rl.max_staleness": 2, "rl.steps": 9}
    timed = simulate(settings, 2, samplers=0, **load)["history"][3:6]
    row = {"max_staleness": 2, "steps": 3, "staleness_mean": sum(column(timed, "staleness_mean")) / 3}
    rows = [row | {"step_seconds": factor * sum(column(timed, "seconds")) / 3} for factor in (1.25, 1 / 1.1)]
    run = {
        "device": "NVIDIA H100",
        "recipe": "nvfp4",
        "layers": 2,
        "prompts": 4,
        "group": 2,
        "max_tokens": 400,
    }
    saved = tmp_path / "run.json"
    saved.write_text(json.dumps(run | load | {"rows": rows, "flags": "--warm-up 3 --set rl.seed=5"}))
    script = Path(__file__).parents[2] / "bench" / "validate_simulator.py"
    result = subprocess.run([sys.executable, script, saved], capture_output=True, text=True)
    cells = [line.strip("| ").split(" | ") for line in result.stdout.splitlines()[2:]]
    assert [(row[8], float(row[11]), row[12]) for row in cells] == [("-20.0%", 0, "no"), ("+10.0%", 0, "yes")]
    assert result.returncode == 1
