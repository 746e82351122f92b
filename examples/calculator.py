"""Teaches a model to reach for a calculator: python examples/calculator.py MODEL [SECTION.KEY=VALUE ...]"""

import operator
import random
import sys
from typing import Literal

import halfbyte as hb


def calculator(a: int, operation: Literal["+", "-", "*"], b: int) -> int:
    """Does arithmetic on two whole numbers, exactly."""
    return {"+": operator.add, "-": operator.sub, "*": operator.mul}[operation](int(a), int(b))


def correct(response, answer):
    return float(str(answer) in response.replace(",", ""))


if __name__ == "__main__":
    pairs = [divmod(n, 9000) for n in random.Random(0).sample(range(9000**2), 2304)]
    rows = [
        {"prompt": f"What is {a + 1000} times {b + 1000}?", "answer": (a + 1000) * (b + 1000)}
        for a, b in pairs
    ]
    settings = {
        "eval.source": rows[:256],
        "run.save_checkpoints": False,
        **dict(s.split("=") for s in sys.argv[2:]),
    }
    hb.train(
        model=sys.argv[1],
        data=rows[256:],
        tools=[calculator],
        reward=correct,
        steps=12,
        max_tokens=160,
        set=settings,
    )
