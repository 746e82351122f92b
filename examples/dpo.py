"""Direct preference optimization (Rafailov et al., 2023) on `hb.Learner`.

python examples/dpo.py Qwen/Qwen3-0.6B pairs.jsonl runs/dpo

Each row has a "prompt", and a "chosen" and a "rejected" reply: as text or as messages, as in TRL.
"""

import json
import sys

import numpy as np

import halfbyte as hb


def margins(log_probs):
    """Each chosen reply's log-prob, less that of the rejected one that follows it."""
    sums = np.array([each.sum(dtype=np.float64) for each in log_probs])
    return sums[0::2] - sums[1::2]


def dpo_step(learner, prompts, replies, reference, beta=0.1, lr=1e-6):
    log_probs = learner.score(prompts, replies)
    logits = beta * (margins(log_probs) - reference)
    # The loss is the mean of -log sigmoid(logits). This is minus its derivative for each margin.
    slopes = beta * np.exp(-np.logaddexp(0, logits)) / len(logits)
    signed = np.outer(slopes, [1, -1]).ravel()
    learner.backward(prompts, replies, list(map(np.full_like, log_probs, signed)))
    return {"loss": float(np.logaddexp(0, -logits).mean()), **learner.step(lr)}


def main(model, data, out, epochs=1, pairs=16, lr=1e-6):
    with open(data, encoding="utf-8") as lines:
        rows = [json.loads(line) for line in lines if line.strip()]
    learner, batches = hb.Learner.load(model), []
    for start in range(0, len(rows), pairs):
        batch = [
            (row["prompt"], row[key]) for row in rows[start : start + pairs] for key in ("chosen", "rejected")
        ]
        prompts, replies = zip(*batch, strict=True)
        # The reference is the starting model, so it is scored before any step and needs no second copy.
        batches.append((prompts, replies, margins(learner.score(prompts, replies))))
    for batch in batches * epochs:
        print(dpo_step(learner, *batch, lr=lr))
    learner.save(out)


if __name__ == "__main__":
    main(*sys.argv[1:])
