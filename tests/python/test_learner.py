import json
import runpy
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from support import END, PROMPTS, low_tokens, train, weights, write_rows

import halfbyte as hb

ASKED = ["one", "one", "two", [5, 6, 7]]
LEAN = {f"optimizer.lean_{part}": "on" for part in ("gradients", "first_moment", "masters", "second_moment")}


@pytest.fixture
def example(request):
    def load(name):
        path = request.config.rootpath / "examples" / name
        assert len(path.read_text().splitlines()) < 60
        return SimpleNamespace(**runpy.run_path(path))

    return load


def state(learner):
    return {name: values.tobytes() for name, values in learner._engine.masters().items()}


def add_gradient(learner, seed=None):
    out = learner.generate(ASKED, max_tokens=7, temperature=0.8, seed=seed)
    scores = learner.backward(ASKED, [o.tokens for o in out], [np.cos(o.tokens) for o in out], 0.8)
    return out, scores


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("nvfp4", {}),
        ("nvfp4", LEAN),
        ("nvfp4", {"optimizer.kind": "sgd", "rl.seed": 3}),
        ("nvfp4-a16", {"recipe.calibration_tokens": 256}),
        ("nvfp4-baseline", {}),
        ("mxfp8", {}),
        ("bf16", {}),
    ],
)
def test_neither_sampling_nor_saving_changes_a_bit(tiny_model, tmp_path, device, recipe, settings):
    plain, busy = (hb.Learner.load(tiny_model, recipe, device, set=settings) for _ in range(2))
    start = state(plain)
    for step in (1, 2, 3):
        for _ in range(2):
            out, scores = add_gradient(plain)
            assert [o.logprobs.tobytes() for o in out] == [each.tobytes() for each in scores]
            assert [o.tokens for o in add_gradient(busy)[0]] == [o.tokens for o in out]
            busy.generate(["something else"] * 40, max_tokens=20, seed=1)
            busy.score(["and this"], [list(range(200))])
        result = plain.step(1e-3)
        assert result == busy.step(1e-3)
        assert result["step"] == step and result["grad_norm"] > 0
        if step < 3:
            busy = hb.Learner.load(busy.save(tmp_path / "saved"), device=device)
    assert state(busy) == state(plain) != start


def test_a_saved_learner_is_a_model_for_everything_else(tiny_model, tmp_path):
    learner = hb.Learner.load(tiny_model, "mxfp8", "cpu")
    add_gradient(learner)
    learner.step(1e-2)
    learner.save(tmp_path)
    assert [path.name for path in tmp_path.glob("*.safetensors")] == ["model.safetensors"]
    ours, theirs = (
        each.generate(ASKED, seed=0) for each in (learner, hb.Policy.load(tmp_path, device="cpu"))
    )
    assert [o.logprobs.tobytes() for o in ours] == [o.logprobs.tobytes() for o in theirs]

    with pytest.raises(hb.InputError, match="start from the weights alone"):
        (tmp_path / "optimizer" / "state.safetensors").write_bytes(b"")
        hb.Learner.load(tmp_path)
    learner.save(tmp_path, optimizer=False)
    reopened = hb.Learner.load(tmp_path, device="cpu")
    add_gradient(reopened)
    assert reopened.step()["step"] == 1


def test_saving_never_writes_over_another_model(tiny_model, tmp_path):
    own = shutil.copytree(tiny_model, tmp_path / "model")
    assert hb.Learner.load(own).save(own) == tmp_path / "model-2"
    assert sorted(path.name for path in own.iterdir()) == sorted(path.name for path in tiny_model.iterdir())


def test_generate_draws_afresh_unless_it_is_given_a_seed(tiny_model):
    learner = hb.Learner.load(tiny_model)
    first, second, third, fourth = (learner.generate(["a"], seed=s)[0].tokens for s in (None, None, 0, 0))
    assert first != second and third == fourth


def test_a_completion_may_be_text(tiny_model):
    learner = hb.Learner.load(tiny_model)
    tokens = [*learner._files.tokenizer.encode("yes"), END]
    assert learner.score(["Well?"], ["yes"])[0].tobytes() == learner.score(["Well?"], [tokens])[0].tobytes()


def test_a_completion_may_be_a_message_or_the_rest_of_a_turn(tiny_model):
    learner, turn = hb.Learner.load(tiny_model), {"role": "assistant", "content": "yes"}
    assert len({each.tobytes() for each in learner.score(["Well?"] * 3, ["yes", turn, [turn]])}) == 1
    assert [len(each) for each in learner.score([[1, 2]] * 2, ["x", "x<|endoftext|>"])] == [2, 2]
    with pytest.raises(hb.InputError, match="completion 0: a message must be the assistant's"):
        learner.score(["Well?"], [{**turn, "role": "user"}])


def test_arrays_and_iterators_mean_what_lists_do(tiny_model):
    learner, norms = hb.Learner.load(tiny_model), set()
    for each in ([1, 0], np.ma.masked_array([1, 5], [0, 1]), np.array([1, 0], object), iter([1, 0])):
        learner.backward([range(1, 4)], [iter([7, 8])], [each])
        norms.add(learner.step(np.array(0.0))["grad_norm"])
    assert len(norms) == 1 and learner.generate("Hi", 2, stop=np.array(["a", "b"]))
    with pytest.raises(hb.InputError, match="prompts must be a list"):
        learner.generate({"input_ids": [[1, 2]]})
    with pytest.raises(hb.InputError, match="seed"):
        learner.generate("Hi", seed=2**63)


def test_what_is_refused_leaves_the_gradient_and_the_weights_whole(tiny_model):
    plain, abused = (hb.Learner.load(tiny_model) for _ in range(2))
    with pytest.raises(hb.InputError, match="call backward first"):
        abused.step(1e-3)
    for learner in (plain, abused):
        add_gradient(learner)
    for completions, given, message in [
        ([[1, 2]], [[1, 1], [1]], "2 prompts but 1 completions"),
        ([[1, 2], [3]], [[1, 1]], "2 completions but 1 arrays"),
        ([[1, 2], [3]], [[1, 1], [1, 1]], "completion 1 has 1 tokens but 2 weights"),
        ([[1, 2], [3]], [[1, 1], [np.nan]], "weight 0 of completion 1 is -?nan"),
        ([[1, 2], [3]], [[1, 1], [1e60]], "finite in FP32"),
        ([[1, 2], [3]], [1.0, 1.0], "a number for each of its tokens"),
        ([[1, 2], [3]], [[1, [1]], ["1"]], "a number for each of its tokens"),
        ([[1, 2], [3]], None, "an array for each completion"),
        ([[1, 2], [257]], [[1, 1], [1]], "completion 1 .*257"),
        ([[1, 2], [-100]], [[1, 1], [1]], "completion 1 .*-100"),
        ([[1, 2], [3] * 5000], [[1, 1], [1] * 5000], "beyond the model's context"),
    ]:
        with pytest.raises(hb.InputError, match=message):
            abused.backward(["a", "b"], completions, given)
    for lr in (-1, np.nan, "1e-3"):
        with pytest.raises(hb.InputError, match="learning rate"):
            abused.step(lr)
    with pytest.raises(hb.InputError, match="prompt 0"):
        abused.generate([[999]])
    assert abused.backward([], [], []) == []
    assert abused.backward(["a", "b"], [[], [1]], [[], [0]])[0].size == 0
    for learner in (plain, abused):
        add_gradient(learner)
        learner.step(1e-3)
    assert state(abused) == state(plain)

    abused.backward(["a"], [[1, 2, 3]], [[3e38] * 3], temperature=0.1)
    assert abused.step(1e-3)["updates_skipped"] == 1
    assert state(abused) == state(plain)
    with pytest.raises(hb.InputError, match=r"lora\.rank"):
        hb.Learner.load(tiny_model, lora=-8)


def test_a_step_waits_for_another_threads_sampling(tiny_model):
    def steps(learner):
        for _ in range(5):
            learner.backward(["a"], [[1, 2]], [[1, 1]])
            learner.step(1e-2)
            yield

    def sample(learner):
        return learner.generate(["b"] * 4, max_tokens=150, seed=0, ignore_eos=True)[-1].logprobs.tobytes()

    alone, shared = (hb.Learner.load(tiny_model) for _ in range(2))
    of_one_version = {sample(alone), *(sample(alone) for _ in steps(alone))}
    with ThreadPoolExecutor(2) as pool:
        samples = [pool.submit(sample, shared) for _ in range(3)]
        list(steps(shared))
    assert {each.result() for each in samples} <= of_one_version
    assert state(shared) == state(alone)


def test_the_grpo_example_gives_trains_bytes_from_trains_rollouts(tiny_model, tmp_path, device, example):
    learner, grpo = hb.Learner.load(tiny_model, device=device), example("grpo.py")

    def whole_number(response, completion_ids):
        """Otherwise a reward at its group's mean may leave one side a residue, and so another batch."""
        return sum(token < 128 for token in completion_ids)

    def follow(step):
        rollouts = step.rollouts
        rewards, tokens = np.array([r.reward for r in rollouts]).reshape(-1, 4), [r.tokens for r in rollouts]
        learner.backward(
            [r.prompt for r in rollouts], tokens, grpo.grpo_weights(rewards, list(map(len, tokens)))
        )
        assert learner.step(1e-3)["grad_norm"] == step.metrics["grad_norm"]

    train(tiny_model, tmp_path / "run", device=device, reward=whole_number, callbacks=[follow])
    assert (learner.save(tmp_path / "own") / "model.safetensors").read_bytes() == weights(tmp_path / "run")


def test_the_grpo_example_learns(tiny_model, tmp_path, example):
    learner, grpo = hb.Learner.load(tiny_model), example("grpo.py")
    rows = [{"question": row["prompt"], "answer": row["answer"]} for row in PROMPTS]

    def reward(text, answer):
        return low_tokens("", text.encode() or b"\xff")

    rewards = [grpo.grpo_step(learner, rows[:2], reward, 16, 4, 3e-3)["reward"] for _ in range(12)]
    assert np.mean(rewards[-3:]) > rewards[0] + 0.2
    grpo.main(tiny_model, write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "out", steps=1, prompts=1)
    assert (tmp_path / "out" / "model.safetensors").exists()


def test_the_dpo_example_comes_to_prefer_what_was_chosen(tiny_model, tmp_path, example, capsys):
    pairs = [{"prompt": row["prompt"], "chosen": "Gladly.", "rejected": "No"} for row in PROMPTS[:6]]
    data = write_rows(tmp_path / "pairs.jsonl", pairs)
    example("dpo.py").main(tiny_model, data, tmp_path / "out", epochs=3, pairs=4, lr=1e-3)
    losses = [json.loads(line.replace("'", '"'))["loss"] for line in capsys.readouterr().out.splitlines()]
    assert losses[0] == pytest.approx(np.log(2)) and losses[-1] < 0.3

    def margin(folder):
        chosen, rejected = hb.Learner.load(folder).score([pairs[0]["prompt"]] * 2, ["Gladly.", "No"])
        return chosen.sum() - rejected.sum()

    assert margin(tmp_path / "out") > margin(tiny_model) + 3
