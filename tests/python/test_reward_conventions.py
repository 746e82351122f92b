"""What a reward function is given, in each stack's convention. The calls are made in this process."""

import asyncio
import functools
import inspect
import sys
from dataclasses import replace

import pytest

import halfbyte as hb
from halfbyte._data import DataSettings, load_dataset
from halfbyte._rewards import Batch, Completion, RunState
from halfbyte._rewards.calling import Call, RewardFunction
from halfbyte._text.answers import Response

CHAT = [{"role": "user", "content": "Capital?"}]


def batch_of(*texts, **columns):
    (row,) = load_dataset(DataSettings([columns or {"question": "Capital?", "answer": "Paris"}])).rows
    completions = [
        Completion(text, [7] * (index + 1), truncated=index == 1) for index, text in enumerate(texts)
    ]
    return Batch(
        row, completions, [1, 2], "<user>Capital?<assistant>", state=RunState(steps_taken=3, steps=9)
    )


def call(function, batch, **extra):
    reward = RewardFunction(function, extra)
    assert reward.signature.missing_columns(batch.row.columns) == []
    made = Call(reward, batch)
    result = made.start()
    return [
        outcome.value
        for outcome in made.finish(asyncio.run(result) if inspect.isawaitable(result) else result)
    ]


def given(parameters, batch, **extra):
    """The arguments that a function with these parameters gets."""
    seen = {}
    call(eval(f"lambda {parameters}: seen.update(locals())", {"seen": seen}), batch, **extra)
    return seen


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ("question, response, answer", ["Capital?", "01", "Paris"]),
        ("ground_truth, response", ["Paris", "01"]),
        ("label, completion", ["Paris", "01"]),
        ("gold, x", ["Paris", "01"]),
        ("answer, output", ["Paris", "01"]),
        ("problem, x, y", ["Capital?", "01", "Paris"]),
        ("level, response", [2, "01"]),
        ("*, truth, prediction", ["Paris", "01"]),
        ("x, y", ["01", "Paris"]),
        ("x, y, /", ["01", "Paris"]),
        ("answer, ground_truth", ["01", "Paris"]),
        ("solution, level", ["01", 2]),
        ("response, scale=3, answer=None", ["01", 3, "Paris"]),
        ("prompt, text, y=None", ["Capital?", "01", "Paris"]),
        ("response, truth, answer", ["01", "Paris", "Paris"]),
        ("response, solution, answer", ["01", "Worked.", "Paris"]),
        ("text, reply", ["01", "Theirs."]),
        ("level, reply", [2, "01"]),
        ("*values", [("01", "Paris")]),
    ],
)
def test_known_names_bind_by_name_and_others_in_order(parameters, expected):
    columns = {
        "question": "Capital?",
        "answer": "Paris",
        "level": 2,
        "solution": "Worked.",
        "reply": "Theirs.",
    }
    seen = given(parameters, batch_of("01", **columns))
    assert list(seen.values()) == expected


@pytest.mark.parametrize(
    ("parameters", "message"),
    [("answer, guess", "ambiguous"), ("level, code", "ambiguous"), ("ground_truth", "takes no response")],
)
def test_what_is_ambiguous_is_refused(parameters, message):
    with pytest.raises(hb.InputError, match=message):
        given(parameters, batch_of("01", question="Capital?", answer="Paris", level=2))


def test_verls_functions_get_what_verl_gives_them():
    batch = batch_of("01", prompt=CHAT, answer="Paris", score=0.0, level=2, extra_info={"index": 4})
    assert given(
        "data_source, solution_str, ground_truth, extra_info, level, score=1.0, **more", batch, bonus=5
    ) == {
        "data_source": None,
        "solution_str": "01",
        "ground_truth": "Paris",
        "extra_info": {"index": 4, "num_turns": 2, "rollout_reward_scores": {}},
        "level": 2,
        "score": 1.0,
        "more": {"bonus": 5},
    }


def test_verls_batch_form():
    def compute_score(data_sources, solution_strs, ground_truths, extra_infos):
        assert data_sources == ["geo"] * 2 and len(extra_infos) == 2
        return [{"score": text == truth} for text, truth in zip(solution_strs, ground_truths, strict=True)]

    assert call(compute_score, batch_of("Paris", "Rome", prompt=CHAT, answer="Paris", data_source="geo")) == [
        1,
        0,
    ]


def test_whatever_trl_can_call_runs():
    def lengths(completion_ids, **kwargs):
        return map(len, completion_ids)

    def by_column(answer, **kwargs):
        return [text == truth for text, truth in zip(kwargs["completions"], answer, strict=True)]

    def progress(**kwargs):
        return [kwargs["trainer_state"].global_step / kwargs["trainer_state"].max_steps] * 2

    async def scaled(completions, scale, **kwargs):
        return [scale] * len(completions)

    batch = batch_of("Paris", "")
    results = [call(f, batch) for f in (lengths, by_column, progress, functools.partial(scaled, scale=2))]
    assert results == [[1, 2], [1, 0], [1 / 3, 1 / 3], [2, 2]]


def test_a_text_prompts_completions_read_as_text_and_as_chats():
    def reward(prompts, completions, **kwargs):
        assert prompts[0] == "Capital?" and [prompts[0][n]["content"] for n in (0, -1)] == [
            "Be brief.",
            "Capital?",
        ]
        assert completions == ["Paris", ""] and completions[0][0] == "P" and completions[0][1:] == "aris"
        return [completion[0]["content"] == "Paris" for completion in completions]

    assert call(reward, replace(batch_of("Paris", ""), state=RunState(system_prompt="Be brief."))) == [1, 0]


def test_trls_own_rewards():
    rewards = pytest.importorskip("trl.rewards")
    batch = batch_of("<think>\nHm.\n</think>\nParis", "Paris", prompt=CHAT)
    assert call(rewards.think_format_reward, batch) == [1, 0]
    assert call(rewards.get_soft_overlong_punishment(2, 1), batch) == [0, -1]
    assert call(rewards.get_repetition_penalty_reward(ngram_size=1), batch) == [0, -0.5]


SLIME = """
from slime.utils.types import Sample

async def one(args, sample: Sample, **kwargs):
    assert sample.prompt + sample.response == "<user>Capital?<assistant>Paris"
    assert sample.prompt[0]["content"] == "Capital?" and [m["role"] for m in sample.prompt] == ["user"]
    assert sample.tokens == [1, 2, 7] and sample.metadata == {"level": 2}
    return {args.reward_key: sample.response == sample.label}

async def group(args, samples: list[Sample], **kwargs):
    return [sample.status == Sample.Status.TRUNCATED for sample in samples]
"""


def test_slimes_functions_run_unchanged(tmp_path, monkeypatch):
    for name in ("slime", "slime.utils", "slime.utils.types"):
        monkeypatch.setitem(sys.modules, name, None)
        del sys.modules[name]
    (tmp_path / "from_slime.py").write_text(SLIME)
    columns = {"prompt": CHAT, "label": "Paris", "metadata": {"level": 2}}
    assert call(f"{tmp_path}/from_slime.py:one", batch_of("Paris", **columns), reward_key="right") == [1]
    assert call(f"{tmp_path}/from_slime.py:group", batch_of("Paris", "Pa", **columns)) == [0, 1]


def test_reasoning_that_the_prompt_opened_reaches_math_through_a_users_function():
    def trl(completions, answer):
        return [hb.rewards.math(c[0]["content"].strip(), a) for c, a in zip(completions, answer, strict=True)]

    texts = [Response(text, "<think>" + text) for text in (r"\boxed{7} ", r"Hm.</think>\boxed{7}")]
    assert call(trl, batch_of(*texts, prompt="Q", answer=7)) == [0, 1]
    assert call(trl, batch_of(*texts, prompt=CHAT, answer=7)) == [0, 1]
