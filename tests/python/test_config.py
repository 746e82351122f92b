import tomllib
from types import MappingProxyType

import numpy as np
import pytest
from support import LOW_TOKENS, PROMPTS, open_engine, read_rows, train, untimed, weights, write_rows

import halfbyte as hb
from halfbyte._config import load_config
from halfbyte._config.config import KEYS
from halfbyte._config.files import read_toml, saved_sections, to_toml
from halfbyte._config.synonyms import SYNONYMS


@pytest.fixture
def load(tiny_model, tmp_path):
    def load(text="", overrides=(), **flags):
        (tmp_path / "run.toml").write_text(text)
        return load_config(tmp_path / "run.toml", {"model": tiny_model, **flags}, overrides)

    return load


def test_set_beats_flags_which_beat_the_file(load):
    config = load("[rl]\nsteps = 1\nprompts = 1\ngroup = 3", ["rl.steps=3"], steps=2, prompts=2)
    assert [config.native["rl"][key] for key in ("steps", "prompts", "group")] == [3, 2, 3]


def test_set_reads_values_without_quotes(load):
    config = load(
        "[data.template_args]\nkept = 1",
        [
            "optimizer.lr=1e-5",
            "recipe.backward=high-precision",
            "recipe.keep=['*.layers.0.*']",
            "rl.shuffle=False",
            "data.system_prompt=1 + 1 = 2",
            "data.prompt_column=2024",
            "data.template_args.enable_thinking=false",
        ],
    )
    assert config.native["optimizer"]["lr"] == 1e-5
    assert config.native["recipe"]["backward"] == "high-precision"
    assert config.native["recipe"]["keep"] == ["*.layers.0.*"]
    assert config.native["rl"]["shuffle"] is False
    assert (config.data.system_prompt, config.data.prompt_column) == ("1 + 1 = 2", "2024")
    assert config.data.template_args == {"kept": 1, "enable_thinking": False}


@pytest.mark.parametrize(
    ("typed", "kept"),
    [
        ("= Go.", " Go."),
        ("=\nA: ", "\nA: "),
        ("= 1", " 1"),
        ("= ", " "),
        (" = Go.", "Go."),
        ('=" Go."', " Go."),
    ],
)
def test_set_keeps_the_spaces_of_text_but_not_of_names(load, typed, kept):
    texts = [key + typed for key in ("data.prompt_suffix", "data.system_prompt")]
    config = load("", [*texts, "data.template_args.end= x", "data.split= test ", "recipe.preset= bf16"])
    assert (config.data.prompt_suffix, config.data.system_prompt) == (kept, kept)
    assert config.data.template_args == {"end": " x"}
    assert (config.data.split, config.native["recipe"]["preset"]) == ("test", "bf16")


def test_takes_numpys_floats_and_any_mapping(load):
    given = {"run.save_minutes": np.float64(2), "reward.weights": [np.float64(0.5)]}
    saved = saved_sections(load(overrides=given | {"reward.args": MappingProxyType({"x": 1})}))
    assert tomllib.loads(to_toml(saved))["reward"].items() >= {"weights": [0.5], "args": {"x": 1}}.items()


def test_a_recorded_recipe_is_the_default_and_a_preset_starts_afresh(load, tiny_model, tmp_path):
    recorded = {"recipe.preset": "mxfp8", "recipe.keep_first_layers": 1}
    open_engine(tiny_model, recorded, training=True).save_model(tmp_path / "model")

    def recipe(text="", **flags):
        fields = load(text, model=tmp_path / "model", **flags).native["recipe"]
        return fields["format"], fields["keep_first_layers"], fields["keep_last_layers"]

    assert recipe() == ("mxfp8", 1, -1)
    assert recipe("recipe.keep_last_layers = 2") == ("mxfp8", 1, 2)
    assert recipe("recipe.keep_last_layers = 2", recipe="nvfp4") == ("nvfp4", 0, -1)
    assert "mxfp8" in repr(hb.Policy.load(tmp_path / "model", device="cpu"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[rl]\nstpes = 3", r'run.toml: unknown setting "rl.stpes"; did you mean rl.steps\?'),
        ("[rl]\nlr = 0.1", r"did you mean optimizer.lr\?"),
        ("[optimizer]\nlearning_rate = 0.1", r"did you mean optimizer.lr\?"),
        ("[algorithm]\nmask_truncated_completions = true", r"did you mean algorithm.mask_truncated\?"),
        ("'actor_rollout_ref.rollout.n' = 8", r"did you mean rl.group\?"),
        ("[optimiser]\nbeta1 = 0.1", r"did you mean optimizer.beta1\?"),
        ("[data]\nprompt_colunm = 'q'", r"did you mean data.prompt_column\?"),
        ("[data.template_arg]\nx = 1", r"did you mean data.template_args\?"),
        ("'data.template_arg.x' = 1", r"did you mean data.template_args\?"),
        ("[algorithm]\nuse_liger_kernel = true", r"; \[algorithm\] has preset, .*kl_beta"),
        ("[deepspeed]\nzero_stage = 3", "; the sections are model, .*optimizer"),
        ("[cluster]\ntimeout = nan", "cluster.timeout is nan; it must be a number from 2 to 86400"),
        ("[environment]\nfactory = 3", "environment.factory is 3; it must be text or a function"),
        ("recipe = 'bf16'", r"did you mean recipe.preset\?"),
        ("[rl]\nsteps = 'many'", 'rl.steps is "many"; it must be a number'),
        ("[optimizer]\nlr = nan", "optimizer.lr"),
        ("[run]\nsave_every = true", "run.save_every is True; it must be a whole number"),
        ("[run]\nkeep_checkpoints = 0", "run.keep_checkpoints is 0"),
        ("[reward]\nweights = ['a']", "reward.weights is .*; it must be a list of numbers"),
        ("[eval]\ntop_p = 2", "eval.top_p is 2"),
        ("[recipe]\npreset = 'nvpf4'", 'did you mean "nvfp4"'),
        ("[recipe]\npreset = 'AUTO'", 'did you mean "auto"'),
        ("[recipe]\npreset = 'gptq'", r'"gptq"\. The choices are nvfp4'),
        ("[rl\n", "run.toml is not valid TOML.*line 1"),
        ("[rl]\nsteps =\xa03", r"line 2.*'steps =\\xa03'"),
        ("format_version = 2", "upgrade Halfbyte"),
    ],
)
def test_refuses_by_name(load, text, message):
    with pytest.raises(hb.InputError, match=message):
        load(text)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_reads_toml_as_windows_saves_it(tiny_model, tmp_path, encoding):
    (tmp_path / "run.toml").write_bytes("[rl]\r\nsteps = 7\r\n".encode(encoding))
    assert load_config(tmp_path / "run.toml", {"model": tiny_model}).native["rl"]["steps"] == 7


def test_a_saved_config_has_every_field_and_reads_back(load, tmp_path):
    awkward = {"a key": ['"\\\n\t\x7f é 😀', {"x": 1e-7, "y": float("inf")}, True]}
    sections = saved_sections(load(overrides={"data.template_args": awkward}, out="somewhere"))
    (tmp_path / "saved.toml").write_text(to_toml(sections), encoding="utf-8")
    assert read_toml(tmp_path / "saved.toml") == sections
    assert sections["data"]["template_args"] == awkward
    assert {f"{name}.{key}" for name, section in sections.items() for key in section} == set(KEYS)


def test_a_saved_config_tells_prompts_from_paths(load, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "a.jsonl", PROMPTS)
    assert saved_sections(load(data=["*.jsonl"]))["data"]["source"] == [f"{tmp_path}/*.jsonl"]
    assert saved_sections(load(data=["*", "2 * 3"]))["data"]["source"] == "<given from Python: list>"


def test_a_runs_own_config_repeats_it_from_another_directory(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "prompts.jsonl", PROMPTS)
    first = train(tiny_model, tmp_path / "first", data="prompts.jsonl", reward=LOW_TOKENS, seed=5)
    monkeypatch.chdir(tmp_path / "first")
    hb.train("config.toml", out=tmp_path / "second")
    assert untimed(read_rows(tmp_path / "second" / "metrics.jsonl")) == untimed(first)
    assert weights(tmp_path / "second") == weights(tmp_path / "first")


def test_the_docs_name_every_setting(request):
    sections = (request.config.rootpath / "docs" / "settings.md").read_text().split("\n## ")
    for key in KEYS:
        name, field = key.split(".")
        assert any(s.startswith(f"`[{name}]`") and f"`{field}`" in s for s in sections), key


def test_other_stacks_names_lead_to_real_settings():
    assert set(SYNONYMS.values()) <= set(KEYS)
