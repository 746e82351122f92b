import math
import os
import pickle
import select
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from halfbyte._data import DataSettings, load_dataset
from halfbyte._errors import InputError
from halfbyte._rewards import Batch, Completion, RewardPool, RewardSettings
from halfbyte._rewards.grader import Grader
from halfbyte._rewards.process import ServiceProcess

CHAT = [{"role": "user", "content": "Q"}]
FUNCTIONS = """
import asyncio, os, time
from neighbour import BONUS

def plain(text, truth):
    return float(text == truth)

def with_prompt(prompt, completion, answer, level, bonus=BONUS):
    return (prompt[0]["content"] == "Q" and completion == answer) * level * bonus

def with_column(response, level):
    return (response == "4") * level / 2

def trl(prompts, completions, completion_ids, level, **kwargs):
    assert prompts[1][0]["content"] == "Q" and completion_ids == [[0], [1]] and level == [2, 2]
    return [c[0]["content"] == m["ground_truth"] for c, m in zip(completions, kwargs["reward_model"])]

async def trl_async(completions, ground_truth):
    return [c[0]["content"] == truth for c, truth in zip(completions, ground_truth)]

def first_only(completions, **kwargs):
    return [10.0, None]

def verl(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": solution_str == ground_truth and data_source == "sums" and extra_info["index"] == 7}

async def slime(args, sample, **kwargs):
    return (sample.response == sample.label) * args.scale + sample.response_length + len(sample.metadata)

meeting = asyncio.Barrier(2)

async def verl_async(solution_str, ground_truth, **kwargs):
    await meeting.wait()  # Passes only if the group's calls run together.
    return solution_str == ground_truth

def unruly(response):
    if response == "hang":
        time.sleep(1e6)
    if response == "crash":
        os._exit(3)
    return {"one": 1.0, "nan": float("nan"), "text": "1", "none": None}[response]

async def unruly_async(response):
    if response == "hang":
        await asyncio.sleep(1e6)
    return unruly(response)

async def unruly_later(response):
    if response == "block":
        time.sleep(1e6)
    await asyncio.sleep(0.05)
    return unruly(response)

running, most, hundred = 0, 0, asyncio.Barrier(100)

async def crowd(response):
    global running, most
    running += 1
    most = max(most, running)
    await hundred.wait()
    await asyncio.sleep(0.05)
    running -= 1
    return most

def too_few(completions):
    return [1.0]
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "neighbour.py").write_text("BONUS = 0.5")
    (tmp_path / "mine.py").write_text(FUNCTIONS)
    return tmp_path / "mine.py"


@pytest.fixture
def row():
    verl = {"data_source": "sums", "reward_model": {"ground_truth": "4"}, "extra_info": {"index": 7}}
    return load_dataset(DataSettings([{"prompt": CHAT, "level": 2, **verl}])).rows[0]


def grade(pool, row, completions):
    pool.submit("key", batch(row, completions))
    ((key, grades),) = pool.poll(None)
    assert key == "key"
    return [None if math.isnan(grade.reward) else grade.reward for grade in grades]


def batch(row, completions):
    return Batch(row, [Completion(text, [index]) for index, text in enumerate(completions)])


def grade_all(pool, row, groups):
    for key, completions in enumerate(groups):
        pool.submit(key, batch(row, completions))
    results = []
    while pool.pending:
        results += pool.poll(None)
    assert pool.poll(None) == []
    return [(key, [grade.reward for grade in grades]) for key, grades in sorted(results)]


def open_pool(function, **options):
    return RewardPool(RewardSettings(function, **{"workers": 1, **options}))


@pytest.mark.parametrize(
    "name", ["plain", "with_prompt", "with_column", "trl", "trl_async", "verl", "verl_async"]
)
def test_each_convention(file, row, name):
    with open_pool(f"{file}:{name}") as pool:
        pool.check([row])
        assert grade(pool, row, ["4", "5"]) == [1.0, 0.0]


def test_weights_arguments_and_functions_that_do_not_apply(file, row):
    functions = ["exact", f"{file}:first_only", f"{file}:with_prompt"]
    with open_pool(functions, weights=[1, -0.5, 10], args={"bonus": 3}) as pool:
        assert grade(pool, row, ["5", "4"]) == [-5.0, 61.0]


def test_slimes_convention(file, row):
    with open_pool(f"{file}:slime", args={"scale": 5}) as pool:
        assert grade(pool, row, ["4", "5"]) == [6.0, 1.0]


def test_answers_not_found_are_counted(row):
    with open_pool("math") as pool:
        assert grade(pool, row, ["Answer: 4", r"Answer: \boxed{4}", "Answer: 5", "4 or so"]) == [1, 1, 0, 0]
    assert (pool.tally.graded, pool.tally.unanswered, pool.tally.failures) == (4, 1, 0)


def test_every_group_comes_back_once_from_a_closure(row):
    offset = 0.5
    with open_pool(lambda response: int(response) + offset, workers=2) as pool:
        results = grade_all(pool, row, [[str(key), "0"] for key in range(200)])
    assert results == [(key, [key + 0.5, 0.5]) for key in range(200)]


def test_async_calls_of_many_groups_run_together_up_to_the_limit(file, row):
    with open_pool(f"{file}:crowd", concurrency=100) as pool:
        results = grade_all(pool, row, [["a"] * 8] * 25)
    assert {reward for _, rewards in results for reward in rewards} == {100}


def test_an_async_call_that_takes_its_process_down_costs_only_itself(file, row):
    with open_pool(f"{file}:unruly_later", timeout=0.5) as pool:
        assert grade(pool, row, ["one", "crash", "one", "one"]) == [1.0, None, 1.0, 1.0]
        assert grade(pool, row, ["block", "one"]) == [None, 1.0]
    assert (pool.tally.failures, pool.tally.timeouts) == (1, 1)


def test_each_function_and_each_logged_number_has_a_name(row):
    def trl(completions, log_metric, log_extra):
        log_metric("spread", 2)
        log_metric("spread", 4)
        for other in (None, "text", [1], float("nan")):
            log_metric("spread", other)
        log_extra("nothing", None)
        log_extra("first", [chat[0]["content"] for chat in completions])
        return [0.5, None]

    def verl(solution_str, ground_truth):
        return {"score": -1, "acc": solution_str == ground_truth, "spread": 7, "parsed": None}

    with open_pool(["exact", trl, verl, verl], weights=[1, 2, 1, 0]) as pool:
        pool.submit(0, batch(row, ["4", "5"]))
        ((_, (right, wrong)),) = pool.poll(None)
    verls = {"verl": -1, "acc": 1, "verl/spread": 7, "verl_2": -1, "verl_2/acc": 1, "verl_2/spread": 7}
    assert right.scores == {"exact": 1, "trl": 0.5, "spread": 3, **verls}
    assert (right.reward, wrong.reward, wrong.notes, "trl" in wrong.scores) == (1, -1, {"first": "5"}, False)


def test_a_bad_call_costs_only_its_own_completion(file, row, caplog):
    with open_pool(f"{file}:unruly", timeout=1) as pool:
        completions = ["raise", "one", "hang", "one", "crash", "nan", "text", "none", "one"]
        assert grade(pool, row, completions) == [1.0 if text == "one" else None for text in completions]
    assert (pool.tally.failures, pool.tally.timeouts) == (5, 1)
    (logged,) = caplog.messages
    assert "row 1" in logged and f'"{file}", line' in logged and "KeyError: 'raise'" in logged


def test_an_async_call_has_its_own_deadline(file, row):
    with open_pool(f"{file}:unruly_async", timeout=0.5) as pool:
        assert grade(pool, row, ["hang", "one", "raise"]) == [None, 1.0, None]
    assert (pool.tally.failures, pool.tally.timeouts) == (1, 1)


@pytest.mark.parametrize(("groups", "returned"), [(2, 2), (100, 7)])
def test_a_reward_that_always_fails_stops_the_run(file, row, groups, returned):
    results = []
    with pytest.raises(InputError, match="a list of 2 numbers"), open_pool(f"{file}:too_few") as pool:
        results.extend(grade(pool, row, ["a", "b"]) for _ in range(groups))
    assert results == [[None, None]] * returned


def test_a_reward_that_breaks_later_stops_the_run(file, row):
    with open_pool(f"{file}:unruly") as pool:
        for completion in ["one", *["raise"] * 63, "one", *["raise"] * 63]:
            grade(pool, row, [completion])
        with pytest.raises(InputError, match="keeps failing"):
            grade(pool, row, ["raise"])


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        ("maths", {}, 'did you mean "math"'),
        ("missing.py:f", {}, "no such reward file"),
        ("{file}:plane", {}, 'no function "plane".*plain'),
        ("{file}", {}, "names no function"),
        ("no_such_package:f", {}, "ModuleNotFoundError"),
        ("{file}:plain", {"args": {"bonsu": 1}}, "bonsu"),
        ("math", {"weights": [1, 2]}, "one finite number for each"),
        ("math", {"timeout": 0}, "reward.timeout"),
    ],
)
def test_a_bad_reward_is_refused_at_the_start(file, function, options, message):
    with pytest.raises(InputError, match=message), open_pool(function.format(file=file), **options):
        pytest.fail("the pool opened")


def test_rows_that_cannot_be_graded_are_refused(file):
    rows = load_dataset(DataSettings(["Q"])).rows
    for function, message in [("math", "row 1 has no label"), (f"{file}:trl", 'takes "level"')]:
        with open_pool(function) as pool, pytest.raises(InputError, match=message):
            pool.check(rows)


# No `if __name__ == "__main__"`. The reward starts a process and then holds the GIL for ever.
SCRIPT = """
import subprocess
from halfbyte._data import Row
from halfbyte._rewards import Batch, Completion, RewardPool, RewardSettings

def reward(response):
    subprocess.Popen(["sleep", "600"])
    print("grading")
    return 9 ** 9 ** 9 ** len(response)

print("started", flush=True)
try:
    with RewardPool(RewardSettings(reward, workers=1, timeout=600)) as pool:
        pool.submit(0, Batch(Row("Q", None, {}, "row 1"), [Completion("abc", [])]))
        pool.poll(None)
except KeyboardInterrupt:
    print("interrupted")
"""


@pytest.mark.parametrize(("end", "output"), [(signal.SIGKILL, b""), (signal.SIGINT, b"interrupted\n")])
def test_workers_and_their_children_end_with_the_script(tmp_path, end, output):
    (tmp_path / "script.py").write_text(SCRIPT)
    with subprocess.Popen(
        [sys.executable, tmp_path / "script.py"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        bufsize=0,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as script:
        assert script.stderr.readline() == b"grading\n"
        os.killpg(script.pid, end)
        # Every descendant holds standard error open, so its end shows that none is left.
        assert select.select([script.stderr], [], [], 60)[0] and script.stderr.read() == b""
        assert script.stdout.read() == b"started\n" + output


def test_reasoning_gym_tasks():
    pytest.importorskip("reasoning_gym")
    settings = DataSettings("reasoning-gym:leg_counting", task_args={"size": 3})
    rows = load_dataset(settings).rows
    assert len(rows) == 3 and rows == load_dataset(settings).rows
    with open_pool("reasoning-gym") as pool:
        assert grade(pool, rows[0], [f"<answer>{rows[0].label}</answer>", "Answer: none"]) == [1.0, 0.0]


def test_sympy_loads_before_the_first_answer_that_needs_it(row):
    def children_of(parent):
        statuses = {}
        for path in Path("/proc").glob("[0-9]*/status"):
            with suppress(OSError):
                statuses[int(path.parent.name)] = path.read_text()
        return {pid for pid, status in statuses.items() if f"PPid:\t{parent}\n" in status}

    others = children_of(os.getpid())
    with open_pool("math") as pool:
        (worker,) = children_of(os.getpid()) - others
        (comparer,) = children_of(worker)
        assert grade(pool, row, [r"\boxed{\sqrt{16}}", r"\boxed{\sqrt{15}}"]) == [1, 0]
        assert children_of(worker) == {comparer}


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_process_that_dies_before_its_first_use_is_started_again(is_loaded):
    process = ServiceProcess(Grader, pickle.dumps(({0: "exact"}, {}, 1.0)))
    process.launch()
    first = process._child
    assert not is_loaded or process.has_spoken(60)
    first.kill()
    os.waitid(os.P_PID, first.pid, os.WEXITED | os.WNOWAIT)
    assert list(process.start()) == [0] and process._child.poll() is None
    process.stop()
