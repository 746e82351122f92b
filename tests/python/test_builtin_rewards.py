import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from halfbyte import rewards
from halfbyte._data import DataSettings, load_dataset


@pytest.mark.parametrize(
    "response",
    [
        "Answer: 34",
        r"Answer: \boxed{34}",
        "**Final Answer**:\n\n$$\n34\n$$",
        r"**Answer: \(34\)**<|im_end|>",
        "<answer>\n34\n</answer>",
        "17 * 2 = 34\n#### 34",
        "The answer is 34. I hope that helps.",
        "\\boxed{12}\nNo, wait.\nAnswer: 34",
        "\\boxed{34}\nAnswer: there are thirty-four",
        r"<think>\boxed{1}</think>\boxed{34}",
        r"[THINK]\boxed{12}[/THINK]\boxed{34}",
        "Final Answer: The final answer is $34$. I hope it is correct.",
        "Answer: Janet has 34 apples left.",
        r"**Answer:** The value of the sum is \(34\).",
        "\\boxed{12}\nFinal Answer: The final answer is $34$.",
        r"\boxed{12}, or rather \boxed{34}",
        "$\\boxed{34}$\n\n$$\\boxed{34}$$",
        r"\boxed{\frac{68}{2}} or \boxed{34}",
    ],
)
def test_marked_answers_are_found(response):
    assert (rewards.math(response, "34"), rewards.math(response, "12")) == (1.0, 0.0)


@pytest.mark.parametrize(
    "response",
    [
        *[
            "34",
            "I tried 34 cases.",
            "#### 34\nA heading",
            r"<think>\boxed{34}",
            r"\boxed{34} or \boxed{34",
            "",
        ],
        *[r"\boxed{1} or \boxed{34}", r"$x=\boxed{1}$, or maybe $x=\boxed{34}$", r"\boxed{1}\boxed{34}"],
        *[
            "Answer: It is not 34.",
            "Answer: It is less than 34",
            "Answer: It is 34 or more",
            "Answer: It is 1 or 34",
        ],
        *[r"Either \boxed{1} or it could be \boxed{34}", r"\boxed{1}. Or \boxed{34}."],
        *["Answer: It is the root of 34", "Answer: There are 34 million", r"[THINK]\boxed{34}"],
    ],
)
def test_unmarked_unfinished_and_hedged_answers_are_wrong(response):
    assert rewards.math(response, "34") == 0.0


@pytest.mark.parametrize(
    ("answer", "truth"),
    [
        (r"\$1{,}200.00", 1200),
        ("\u22125 apples", "-5"),
        (r"5\text{ cm}^2", "5"),
        (r"5\text{ million}", "5,000,000"),
        (r"25\%", "0.25"),
        ("0.0000001", 1e-7),
        ("0.12345678901234567890123", Decimal("0.12345678901234567890123")),
        ("evelyn", r"\text{Evelyn}"),
        ("2", ["1", "2"]),
        ("1 1/2", "1.5"),
        (r"\frac 3 4", "0.75"),
        ("2^{64} + 1", 2**64 + 1),
        ("2 + 3 = 5", "5"),
        ("3g+2", "2+3g"),
        ("(1, a)", "(2 - 1, a)"),
        (r"\frac12\text{ m}", "0.5"),
        (r"2\sqrt{2} \text{ cm}^2", r"\sqrt8"),
        (r"\frac{1}{2} meters", "0.5"),
        (r"5.0\text{ m}", "5m"),
        (r"4.5\times10^{-4}", "4.5e-4"),
        ("4.5 \xd7 10\u207b\u2074", 0.00045),
        (r"\frac{9}{20000}", "4.5E-4"),
        (r"6.02 \cdot 10^{23} \text{ atoms}", "6.02e+23"),
        ("10^{30}", "1e30"),
        ("2e-1", "-1 + 2e"),
        ("0.333333", r"\frac13"),
        (r"\sqrt2", 2**0.5),
        (r"4:15\text{ p.m.}", "4:15 PM"),
        ("16:15", r"4:15\text{ p.m.}"),
        ("2:4", "1:2"),
        ("B) 40", "B"),
        ("B", r"\textbf{(B) }40"),
        (r"\text{(B)}\ 40", "40"),
        ("C. Paris", "(C)"),
        ("1234567", r"1,\! 234,\! 567"),
        ("32348", r"\$32,\!348"),
        ("6, 1", r"So $\boxed{1}$ and $\boxed{6}$."),
        (r"1} and \boxed{6", "1, 6"),
        (r"x = 3 \text{ or } x = 4", "4, 3"),
        (r"(4, 5) \cup (-\infty, 3]", r"(-\infty,3]\cup(4,5)"),
        (r"\frac{1}{\sqrt2}", r"Halving gives $\boxed{\frac{\sqrt{2}}{2}}$."),
    ],
)
def test_equal_values(answer, truth):
    assert rewards.math(rf"\boxed{{{answer}}}", truth) == 1.0


@pytest.mark.parametrize(
    ("answer", "truth"),
    [
        (r"5 \text{ or more}", "5"),
        (r"5 \text{ (maybe 6)}", "5"),
        ("3 = 4 = 5", "5"),
        ("3 4", "7"),
        ("3, 4", "4"),
        ("x = 5", "y = 5"),
        ("2 xy", "2"),
        (r"\frac12\text{ million}", "0.5"),
        ("52_8", "52_9"),
        ("east", "seat"),
        (r"\frac{1}{10^8}", "0.00000002"),
        ("18446744073709551616", 2**64 + 1),
        ("9" * 5000, "9"),
        ("5", "5h"),
        ("2 m", "2"),
        (r"\frac12 ab", r"\frac12"),
        (r"3\mathrm{i}", "3"),
        (r"4.5\times10^{-40}", "4.6e-40"),
        ("2^{-100}", "2^{-101}"),
        (r"\frac{\pi}{10^{400}}", r"\frac{2\pi}{10^{400}}"),
        ("2^{100}", "2^{100} + 1"),
        ("(0.0000001, 2)", "(0.0000002, 2)"),
        (r"2\mathbf{v}", "2"),
        ("0.5000001", r"\frac12"),
        (r"8:30\text{ a.m.}", r"4:15\text{ a.m.}"),
        ("8:30", "4:15"),
        (r"4:15\text{ p.m.}", r"4:15\text{ a.m.}"),
        ("B) 40", "C"),
        ("B) 41", "B) 40"),
        ("B) 40 or C) 50", "B"),
        ("(B) (C)", "B"),
        ("6", r"\boxed{1} and \boxed{6}"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_hedges_and_near_misses(answer, truth):
    assert rewards.math(rf"\boxed{{{answer}}}", truth) == 0.0


def test_an_endless_answer_is_wrong_off_the_main_thread():
    with ThreadPoolExecutor(1) as threads:
        assert threads.submit(rewards.math, r"\boxed{9^{9^{9^{9}}}}", "1").result() == 0.0
    assert rewards.math(r"\boxed{9^{1/2}}", "3") == 1.0


def test_the_labelled_cases(shared):
    cases = [json.loads(line) for line in shared("data/answers.jsonl").read_text().splitlines()]
    cases = [case for case in cases if case["tier"] != "policy"]
    assert cases
    assert [c["kind"] for c in cases if rewards.math(c["response"], c["ground_truth"]) != c["expected"]] == []


def test_boxes_keep_the_names_before_them():
    assert rewards.math(r"$x = \boxed{3}$ and $y = \boxed{6}$", "x = 3, y = 6") == 1.0
    assert rewards.math(r"$x = \boxed{6}$ and $y = \boxed{3}$", "x = 3, y = 6") == 0.0


def test_the_cases_of_math_verify(shared):
    cases = [json.loads(line) for line in shared("data/math-verify-pairs.jsonl").read_text().splitlines()]
    differing = [c for c in cases if rewards.math(c["response"], c["ground_truth"]) != c["expected"]]
    assert [(case["response"][-80:], case["ground_truth"][-80:]) for case in differing] == []


def test_gsm8k_solutions_earn_their_own_labels_only(shared):
    rows = load_dataset(DataSettings(shared("data/gsm8k-train.jsonl"))).rows
    for row in rows:
        value = int(row.label.replace(",", ""))
        solution = row.columns["answer"]
        assert [rewards.math(solution, truth) for truth in (row.label, solution, value + 1)] == [1, 1, 0]


def test_exact_compares_text():
    for response in [" 07\n", "<think>6</think>07<|im_end|>", "So,\nAnswer: 07"]:
        assert (rewards.exact(response, "07"), rewards.exact(response, 7)) == (1.0, 0.0)
    assert (rewards.exact("Paris", "paris"), rewards.exact("7", 7)) == (0.0, 1.0)


def test_importing_loads_no_heavy_package():
    code = (
        "import sys, halfbyte._data, halfbyte._hub, halfbyte._rewards, halfbyte.rewards;"
        "assert halfbyte.rewards.math('Answer: 3', 3) == 1;"
        "print(*sys.modules)"
    )
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    heavy = {"cloudpickle", "huggingface_hub", "jinja2", "math_verify", "pyarrow", "sympy", "tokenizers"}
    assert not heavy.intersection(loaded.split())
