"""Teaches a model to use a calculator. Run: python calculator.py MODEL [SECTION.KEY=JSON ...]"""

import json
import random
import re
import sys
from typing import Literal

import halfbyte as hb


def calculator(a: int, operation: Literal["+", "-", "*"], b: int) -> int:
    """Does arithmetic on two whole numbers, exactly."""
    return {"+": a + b, "-": a - b, "*": a * b}[operation]


def correct(response, answer):
    return str(answer) in re.findall(r"\d+", response.replace(",", ""))


STORIES = ["A farm has {} rows of {} plants. How many plants?", "{} people each pay ${}. What is the sum?"]
random.seed(0)
pairs = [random.sample(range(1000, 10000), 2) for _ in range(1024)]
rows = [{"prompt": random.choice(STORIES).format(a, b), "answer": a * b} for a, b in pairs]
settings = {"eval.source": rows[:256], "rl.steps": 50, "sampling.max_tokens": 192}
settings |= {key: json.loads(value) for key, value in (text.split("=") for text in sys.argv[2:])}
print(hb.train(model=sys.argv[1], data=rows[256:], tools=[calculator], reward=correct, set=settings))
