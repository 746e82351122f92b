import asyncio
import json
import runpy
import shutil
import threading
from types import SimpleNamespace

import pytest
from support import END, PROMPTS, halfbyte, make_model, open_engine, read_rows, weights, write_rows
from support import train as train_with_reward

import halfbyte as hb
from halfbyte._config import load_config
from halfbyte._config.files import saved_sections, to_toml

CHATML = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<|endoftext|>\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def train(*arguments, reward=None, **flags):
    return train_with_reward(*arguments, reward=reward, **flags)


@pytest.fixture(scope="module")
def brief_model(tiny_model, tmp_path_factory):
    """A chat model that says one of "1", "2" and "3", and then ends its turn."""
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("brief") / "model")
    (folder / "chat_template.jinja").write_text(CHATML)
    one = 16
    ends = [token for token in range(257) if token not in (one, one + 1, one + 2)]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    return folder


class TwoTurns:
    def reset(self, row):
        self.turns = 0

    def step(self, reply):
        self.turns += 1
        return [7, 8, 9], float(reply.tokens[0] < 128), self.turns == 2


class AsyncTwoTurns(TwoTurns):
    async def step(self, reply):
        await asyncio.sleep(0)
        return super().step(reply)


def test_learns_with_the_environments_tokens_outside_the_loss(brief_model, tmp_path, device):
    flags = {"steps": 12, "group": 16, "max_tokens": 20, "device": device, "set": {"log.samples": 2}}
    rows = train(brief_model, tmp_path, environment=TwoTurns, **flags)
    assert rows[-1]["reward"] > rows[0]["reward"] + 0.4
    for row in rows:
        assert row["turns_mean"] == 2
        assert row["tokens_checked"] == row["tokens"] == pytest.approx(32 * (row["length_mean"] - 3))
        assert row["logprob_diff_max"] == 0


def test_async_methods_and_route_replay_change_nothing(brief_model, tmp_path, device):
    flags = {"max_tokens": 20, "device": device}
    chunked = {"engine.prefill_tokens": 8}
    plain = train(brief_model, tmp_path / "plain", environment=TwoTurns, **flags)
    other = train(
        brief_model,
        tmp_path / "other",
        environment=AsyncTwoTurns,
        set=chunked | {"algorithm.replay_routes": True},
        **flags,
    )
    assert all(row["tokens_checked"] == row["tokens"] and row["logprob_diff_max"] == 0 for row in other)
    assert (plain[0]["reward"], plain[0]["entropy"]) == (other[0]["reward"], other[0]["entropy"])
    assert device != "cpu" or weights(tmp_path / "plain") == weights(tmp_path / "other")


def test_the_models_tokens_are_never_encoded_again(tmp_path):
    folder = make_model(tmp_path / "model", vocab_size=258)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary.update({"<|endoftext|>": END, "ab": 257})
    tokenizer["model"]["merges"] = [["a", "b"]]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    p, a, b, ab, t, y, n = (vocabulary[piece] for piece in ("p", "a", "b", "ab", "t", "y", "n"))

    # The model spells "ab" in two tokens, and later says whether it still sees them.
    engine = open_engine(folder, training=True)
    for _ in range(40):
        contexts = [[p], [p, a, b, END, t], [p, ab, END, t], [p, ab, t]]
        engine.supervise(contexts, [[a, b, END], [y, END], [n, END], [n, END]], 3e-3)
    engine.save_model(folder)
    heard = []

    class Tool:
        def reset(self, row):
            return "p"

        def step(self, reply):
            heard.append((reply.text, reply.tokens))
            return "t", 0.0, reply.text != "ab"

    flags = {"steps": 1, "prompts": 1, "group": 1, "max_tokens": 10, "set": {"sampling.temperature": 0}}
    (row,) = train(folder, tmp_path / "run", environment=Tool, **flags)
    assert heard == [("ab", [a, b, END]), ("y", [y, END])]
    assert (row["tokens_checked"], row["length_mean"], row["logprob_diff_max"]) == (5, 6, 0)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_waiting_rollout_holds_up_no_other(brief_model, tmp_path, is_async):
    released = threading.Event()

    class Waiting(TwoTurns):
        def reset(self, row):
            super().reset(row)
            self.is_slow = row["answer"] == "0"
            if row["answer"] == "8":  # The bound admits this prompt only after two updates.
                released.set()

        def step(self, reply):
            assert not self.is_slow or released.wait(120)
            return super().step(reply)

    class AsyncWaiting(Waiting):
        async def step(self, reply):
            while self.is_slow and not released.is_set():
                await asyncio.sleep(0.01)
            return super().step(reply)

    flags = {"steps": 5, "max_staleness": 2, "max_tokens": 20, "set": {"rl.shuffle": False, "log.samples": 2}}
    rows = train(brief_model, tmp_path, environment=AsyncWaiting if is_async else Waiting, **flags)
    assert [row["step"] for row in read_rows(tmp_path / "samples.jsonl") if row["index"] == 0] == [3]
    assert sum(row["rewards_failed"] for row in rows) == 0


def test_the_length_limit_ends_an_endless_episode(brief_model, tmp_path):
    closed = []

    class Endless:
        def reset(self, row):
            return None

        def step(self, reply):
            return "go", 1.0, False

        def close(self):
            closed.append(self)

    (row,) = train(brief_model, tmp_path, environment=Endless, steps=1, max_tokens=50)
    assert row["reward"] == row["turns_mean"] == 3
    assert row["truncated_fraction"] == 1 and row["length_max"] <= 50
    assert len(closed) == 8
    assert "\n<user>go\n<assistant>" in read_rows(tmp_path / "samples.jsonl")[0]["completions"][0]


def test_failures_and_hangs_are_counted_and_the_run_goes_on(brief_model, tmp_path, caplog):
    never = threading.Event()

    class Unreliable(TwoTurns):
        def reset(self, row):
            super().reset(row)
            self.number = int(row["answer"])

        def step(self, reply):
            if self.number == 0:
                raise RuntimeError("the tool broke")
            if self.number == 1:
                never.wait()
            return ([9999], 0.0, False) if self.number == 2 else super().step(reply)

    settings = {"rl.shuffle": False, "environment.timeout": 2}
    (row,) = train(
        brief_model, tmp_path, environment=Unreliable, steps=1, prompts=4, max_tokens=20, set=settings
    )
    never.set()
    assert (row["rewards_failed"], row["rewards_timed_out"]) == (12, 4)
    assert caplog.text.count("the environment failed") == 1


@pytest.mark.parametrize("steps", [1, 1000])
def test_an_environment_that_always_fails_stops_the_run(brief_model, tmp_path, steps):
    class Wrong(TwoTurns):
        def step(self, reply):
            return 1.0

    with pytest.raises(hb.InputError, match=r"(?s)all failed.*return \(observation, reward, done\)"):
        train(brief_model, tmp_path, environment=Wrong, steps=steps)


def test_players_are_compared_with_their_own_seat(brief_model, tmp_path):
    class Unfair:
        players = 2

        def reset(self, row):
            return {0: "first", 1: "second"}

        def step(self, replies):
            assert set(replies) == {0, 1}
            return {}, {0: 1.0, 1: -1.0}, True

    (row,) = train(brief_model, tmp_path / "even", environment=Unfair, steps=1)
    assert (row["reward"], row["dead_groups"], row["grad_norm"]) == (0, 2, 0)
    with pytest.raises(hb.InputError, match="multiples of 2"):
        train(brief_model, tmp_path / "odd", environment=Unfair, group=3)


def test_a_reward_beside_an_environment_counts_too(brief_model, tmp_path):
    def turns(completions, **kwargs):
        return [10 * len(chat) for chat in completions]

    chats = [{"prompt": [{"role": "user", "content": "Hi"}]}]
    (row,) = train(
        brief_model, tmp_path, environment=TwoTurns, reward=turns, data=chats, steps=1, max_tokens=20
    )
    assert row["reward/turns"] == 20 and row["reward"] == pytest.approx(20 + row["reward/TwoTurns"])


def test_math_counts_beside_an_environment_only_if_it_was_asked_for(brief_model, tmp_path):
    released = 'format_version = 1\nreward.function = "math"\nenvironment.factory = "game.py:Game"\n'
    (tmp_path / "config.toml").write_text(released)
    assert load_config(tmp_path / "config.toml", {"model": brief_model}).reward.functions == []
    asked = load_config(tmp_path / "config.toml", {"model": brief_model, "reward": "math"})
    (tmp_path / "config.toml").write_text(to_toml(saved_sections(asked)))
    assert load_config(tmp_path / "config.toml", {}).reward.functions == ["math"]


@pytest.mark.parametrize("function", ['"game.py:one"', '["math", "game.py:one"]'])
def test_a_run_of_version_0_1_keeps_its_objective(brief_model, tmp_path, caplog, function):
    path = tmp_path / "config.toml"
    path.write_text(
        f'format_version = 1\nenvironment.factory = "game.py:Game"\n[reward]\nfunction = {function}\n'
        "weights = []\nargs = {}\ntimeout = 30.0\nworkers = 0\n"
    )
    assert load_config(path, {"model": brief_model}).reward.functions == []
    assert "give it again" in caplog.text
    path.write_text(to_toml(saved_sections(load_config(path, {"model": brief_model, "reward": "exact"}))))
    assert load_config(path, {}).reward.functions == ["exact"]


def test_each_episode_has_its_own_row(brief_model, tmp_path):
    class Scribbler:
        def reset(self, row):
            row["prompt"].append({"role": "user", "content": "more"})
            row["tags"]["seen"] += 1
            self.reward = len(row["prompt"]) + row["tags"]["seen"]

        def step(self, reply):
            return None, self.reward, True

    data = [{"prompt": [{"role": "user", "content": "Hi"}], "tags": {"seen": 0}}]
    assert [row["reward"] for row in train(brief_model, tmp_path, environment=Scribbler, data=data)] == [
        3
    ] * 4


def test_an_async_method_that_blocks_is_named_and_later_episodes_go_on(brief_model, tmp_path, caplog):
    released = threading.Event()

    class Blocking(TwoTurns):
        def reset(self, row):
            super().reset(row)
            self.blocks = row["answer"] == "0"

        async def step(self, reply):
            if self.blocks:
                released.wait()
            return super().step(reply)

    settings = {"rl.shuffle": False, "environment.timeout": 0.5}
    rows = train(brief_model, tmp_path, environment=Blocking, steps=2, prompts=1, max_tokens=20, set=settings)
    released.set()
    assert [row["rewards_failed"] for row in rows] == [4, 0]
    assert "blocks the event loop" in caplog.text and "released.wait()" in caplog.text


def test_the_process_exits_though_calls_hang_in_thread_pools(brief_model, tmp_path):
    (tmp_path / "game.py").write_text(
        "import asyncio, concurrent.futures, time\n"
        "pool = concurrent.futures.ThreadPoolExecutor()\n"
        "class Game:\n"
        "    def reset(self, row): self.pool = {'0': None, '1': pool}.get(row['answer'], 0)\n"
        "    async def step(self, reply):\n"
        "        if self.pool != 0:\n"
        "            await asyncio.get_running_loop().run_in_executor(self.pool, time.sleep, 1e6)\n"
        "        return None, 1, True\n"
    )
    flags = ["--environment=game.py:Game", "--set=environment.timeout=0.5", "--max-tokens=2", "--json"]
    data = write_rows(tmp_path / "data.jsonl", PROMPTS[:4])
    result = halfbyte("eval", "--model", brief_model, "--data", data, "--device=cpu", *flags, cwd=tmp_path)
    assert json.loads(result.stdout)["rewards_timed_out"] == 2


def test_is_reachable_from_a_config(brief_model, tmp_path):
    (tmp_path / "game.py").write_text(
        "class Game:\n"
        "    def __init__(self, prize): self.prize = prize\n"
        "    def reset(self, row): return row['prompt']\n"
        "    def step(self, reply): return None, self.prize, True\n"
    )
    (tmp_path / "run.toml").write_text(
        'data.source = "data.jsonl"\n[environment]\nfactory = "game.py:Game"\nargs = {prize = 0.25}\n'
    )
    write_rows(tmp_path / "data.jsonl", PROMPTS)
    result = halfbyte("eval", "run.toml", "--model", brief_model, "--device=cpu", "--json", cwd=tmp_path)
    assert json.loads(result.stdout)["avg@1"] == 0.25


@pytest.fixture
def example(request):
    return lambda name: SimpleNamespace(**runpy.run_path(request.config.rootpath / "examples" / name))


def test_the_nim_example(example, brief_model, tmp_path):
    example("nim.py").main(
        brief_model, out=tmp_path, steps=16, prompts=4, lr=2e-3, max_tokens=400, device="cpu"
    )
    rows = read_rows(tmp_path / "metrics.jsonl")
    assert rows[-1]["turns_mean"] > rows[0]["turns_mean"] + 0.3  # It has learned to make legal moves.
    assert all(row["logprob_diff_max"] == 0 == row["rewards_failed"] for row in rows)
