"""Where a response ends, and which responses the loss leaves out."""

import json
import math

import pytest
from commands import halfbyte
from in_process import stand_in_for_ray
from scripted import scripted_model
from support import END, read_rows, train

import halfbyte as hb
from halfbyte._training.exchange import Exchange


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return scripted_model(tmp_path_factory.mktemp("scripted"))


@pytest.mark.parametrize(
    ("stop", "text"),
    [
        ("END", "one two END three"),
        (["four", "ne t"], "one two EN"),
        ("o", "one "),
        ("Sone", "one two END three four"),
    ],
)
def test_a_response_ends_with_the_token_that_completes_a_stop(model, stop, text):
    (completion,) = hb.Policy.load(model, "bf16", "cpu").generate("S", temperature=0, stop=stop)
    assert (completion.text, completion.truncated) == (text, False)


def test_stops_cut_what_would_have_been_drawn(tiny_model, device):
    policy = hb.Policy.load(tiny_model, device=device)
    whole = policy.generate(["Hi"] * 16, 200, ignore_eos=True)
    # A stop may span the tokens of a character, and a special token shows only to a stop that spells it out.
    stops = ["|", "\u00e9", whole[0].text[2:4].replace("\ufffd", "?"), "<|endoftext|>"]
    cut = policy.generate(["Hi"] * 16, 200, ignore_eos=True, stop=stops, stop_token_ids=[7])
    for full, short in zip(whole, cut, strict=True):
        ends = [
            count
            for count, token in enumerate(full.tokens, 1)
            if token in (7, END) or any(stop in policy._files.decode(full.tokens[:count]) for stop in stops)
        ]
        assert short.tokens == full.tokens[: min(ends, default=200)] and short.truncated == (not ends)
    assert len({len(short.tokens) for short in cut}) > 8
    assert len(policy.generate("Hi", 4000, ignore_eos=True, stop="endoftext")[0].tokens) > 1000


@pytest.mark.parametrize("ray", [None, "local"])
def test_in_training_and_evaluation(model, tmp_path, monkeypatch, ray):
    stand_in_for_ray(monkeypatch)
    data = [{"prompt": "S", "answer": "one two END three"}]
    settings = {"sampling.stop": "END", "sampling.temperature": 0, "eval.source": data}
    (row,) = train(
        model, tmp_path, data=data, reward="exact", steps=1, max_tokens=3, lr=0, ray=ray, set=settings
    )
    assert (row["reward"], row["length_max"], row["truncated_fraction"]) == (1, 3, 0)
    assert [(e["reward"], e["truncated_fraction"]) for e in read_rows(tmp_path / "eval.jsonl")] == [
        (1, 0)
    ] * 2


def test_in_generate(model):
    done = halfbyte("generate", "S", "--model", model, "--temperature=0", "--set=sampling.stop= t", "--json")
    assert json.loads(done.stdout)["completions"][0]["text"] == "one two EN"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stop": [""]}, "empty string"),
        ({"stop_token_ids": [999]}, "stop_token_ids"),
        ({"stop_token_ids": ["a"]}, "a number"),
    ],
)
def test_bad_stops_are_refused(tiny_model, tmp_path, settings, message):
    with pytest.raises(hb.InputError, match=message):
        train(tiny_model, tmp_path, set={"sampling": settings})


def test_truncated_responses_can_be_left_out_of_the_loss(tiny_model, tmp_path, caplog):
    settings = {"algorithm.mask_truncated": True, "log.samples": 2}
    (row,) = train(tiny_model, tmp_path / "all", steps=1, max_tokens=1, set=settings)
    assert (row["truncated_fraction"], row["tokens"], row["grad_norm"]) == (1, 0, 0)
    assert "no token" in caplog.text

    (row,) = train(
        tiny_model, tmp_path / "some", steps=1, set=settings | {"sampling.stop_token_ids": [*range(30)]}
    )
    groups = read_rows(tmp_path / "some" / "samples.jsonl")
    kept = [
        n for group in groups for n, cut in zip(group["lengths"], group["truncated"], strict=True) if not cut
    ]
    assert 0 < len(kept) < 8 and row["tokens"] == sum(kept) and row["grad_norm"] > 0


@pytest.mark.parametrize("preset", ["grpo", "gspo"])
def test_masked_tokens_give_no_gradient_when_the_trainer_has_another_format(tiny_model, tmp_path, preset):
    band = {"preset": preset, "importance": "mask", "importance_low": 1, "importance_high": 1}
    (row,) = train(tiny_model, tmp_path, steps=1, set={"algorithm": band, "recipe.trainer_format": "bf16"})
    assert row["dead_groups"] < 2 and row["grad_norm"] == 0


def test_a_gap_that_is_nan_is_a_broken_promise(tiny_model, tmp_path, monkeypatch, caplog):
    take_trained = Exchange.take_trained

    def with_nan(self, tickets):
        groups, figures = take_trained(self, tickets)
        return groups, figures | ({"logprob_diff_max": math.nan} if groups[0].steps_taken == 1 else {})

    monkeypatch.setattr(Exchange, "take_trained", with_nan)
    train(tiny_model, tmp_path)
    assert "step 2: the sampler's and the trainer's log-probs differ" in caplog.text
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["logprob_diff_max"] is None and summary["tokens_checked"] > 0
