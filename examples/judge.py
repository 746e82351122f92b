"""A reward that asks a judge behind any OpenAI-style server, such as `halfbyte serve`. It needs `openai`.

halfbyte serve --model Qwen/Qwen3-30B-A3B
halfbyte train --model Qwen/Qwen3-0.6B --data prompts.jsonl --reward examples/judge.py:judge \
    --set reward.args.base_url=http://127.0.0.1:8000/v1 --set reward.concurrency=128
"""

import math
import os
from functools import cache

from openai import AsyncOpenAI

QUESTION = """Question:
{prompt}

Reference answer:
{reference}

Response:
{response}

Does the response answer the question correctly? Reply Y or N."""


@cache
def client(base_url):
    return AsyncOpenAI(base_url=base_url, api_key=os.environ.get("JUDGE_API_KEY", "unused"))


async def judge(prompt, response, ground_truth, *, base_url, model=None):
    """The judge's probability of yes against no. One that considers neither has failed, and gives no 0."""
    asked = prompt if isinstance(prompt, str) else prompt[-1]["content"]
    question = QUESTION.format(prompt=asked, reference=ground_truth, response=response)
    reply = await client(base_url).chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": question}],
        max_tokens=1,
        logprobs=True,
        top_logprobs=20,
        extra_body={"chat_template_kwargs": {"enable_thinking": False}},
    )
    likeliest = reply.choices[0].logprobs.content[0].top_logprobs
    yes, no = (
        sum(math.exp(entry.logprob) for entry in likeliest if entry.token.strip().lower() in words)
        for words in (("y", "yes"), ("n", "no"))
    )
    if not yes + no:
        raise ValueError(f"the judge's reply starts with {likeliest[0].token!r}")
    return {"score": yes / (yes + no), "judge_confidence": yes + no}
