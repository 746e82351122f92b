"""GRPO, written out on `hb.Learner`. Change the loss, or the loop, here.

python examples/grpo.py Qwen/Qwen3-0.6B gsm8k.jsonl runs/grpo
"""

import json
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import halfbyte as hb

SUFFIX = r" Think step by step, and put the final answer in \boxed{}."
GRADERS = ThreadPoolExecutor(4)  # A few answers go to SymPy, which is slow.


def grpo_weights(rewards, lengths):
    """Minus the loss's derivative for each token's log-prob. `rewards` has a row for each group.

    The samples come from the very weights that are trained, so PPO's ratio is exactly 1 and never clips.
    """
    centred = rewards - rewards.mean(axis=1, keepdims=True)
    advantages = (centred / (rewards.std(axis=1, ddof=1, keepdims=True) + 1e-6)).ravel()
    return [
        np.full(n, advantage / (n * len(lengths))) for advantage, n in zip(advantages, lengths, strict=True)
    ]


def grpo_step(learner, rows, reward=hb.rewards.math, group=8, max_tokens=384, lr=1e-6):
    rows = [row for row in rows for _ in range(group)]
    prompts = [row["question"] + SUFFIX for row in rows]
    out = learner.generate(prompts, max_tokens=max_tokens)
    rewards = np.array([*GRADERS.map(reward, [o.text for o in out], [row["answer"] for row in rows])])
    tokens = [o.tokens for o in out]
    learner.backward(prompts, tokens, grpo_weights(rewards.reshape(-1, group), [len(t) for t in tokens]))
    return {"reward": float(rewards.mean()), **learner.step(lr)}


def main(model, data, out, steps=45, prompts=32):
    with open(data, encoding="utf-8") as lines:
        rows = [json.loads(line) for line in lines if line.strip()]
    learner, order = hb.Learner.load(model), random.Random(0)
    for _ in range(steps):
        print(grpo_step(learner, order.sample(rows, prompts)))
    learner.save(out)


if __name__ == "__main__":
    main(*sys.argv[1:])
