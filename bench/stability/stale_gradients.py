"""What each correction for staleness does to the gradient, when only the activations' rounding has changed.

    python bench/stability/stale_gradients.py ibm-granite/granite-3.1-1b-a400m-instruct gsm8k-train.jsonl

The engine samples under `nvfp4`. It shows no whole distributions, so transformers then scores the samples
under that recipe, twice, with the embeddings jittered to draw the rounding afresh. One pass plays the
sampler, and the other the trainer. A token's value is its probability under the unquantized model. Gradients
are with respect to the logits, and are exact expectations over the likeliest tokens.
"""

import argparse
import json
from functools import partial
from pathlib import Path

import torch
from pretrained import COMMON
from tables import table
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import halfbyte as hb
from halfbyte import _core

Sample = tuple[list[int], list[int]]

LIKELIEST = 64
JITTER = 1e-3
KEPT_SHARE = 0.15
SHARPNESSES = (1, 3)  # On GSM8K, RL lowers the entropy about as tripling the logits does.


def rounded(x: Tensor, scope: str = "row") -> Tensor:
    return torch.from_numpy(hb.quantize(x, scope=scope).dequantize())


def experts_forward(experts: torch.nn.Module, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    x, out = rounded(x), torch.zeros_like(x)
    for expert in chosen.unique():
        rows, slots = torch.where(chosen == expert)
        gate, up = (x[rows] @ experts.gate_up_proj[expert].T).chunk(2, dim=-1)
        hidden = rounded(experts.act_fn(gate) * up)
        out[rows] += hidden @ experts.down_proj[expert].T * weights[rows, slots, None]
    return out


def logits_of(model: torch.nn.Module, samples: list[Sample], jitter: float = 0) -> Tensor:
    rows = []
    for prompt, response in samples:
        embedded = model.get_input_embeddings()(torch.tensor([prompt + response[:-1]]))
        embedded *= 1 + jitter * torch.randn_like(embedded)
        rows.append(model(inputs_embeds=embedded, logits_to_keep=len(response), use_cache=False).logits[0])
    return torch.cat(rows)


def score(name: str, samples: list[Sample]) -> list[Tensor]:
    """The logits unquantized, with quantized weights, and under two roundings of the activations too."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    logits = [logits_of(model, samples)]
    layers = [module for path, module in model.named_modules() if path.endswith(".experts")]
    quantized = layers[: len(layers) - round(KEPT_SHARE * len(layers))]
    for experts in quantized:
        for matrix in (*experts.gate_up_proj, *experts.down_proj):
            matrix.copy_(rounded(matrix, "tensor"))
    logits.append(logits_of(model, samples))
    for experts in quantized:
        experts.forward = partial(experts_forward, experts)
    logits += [logits_of(model, samples, JITTER) for _ in range(2)]
    likeliest = sum(each.softmax(-1) for each in logits).topk(LIKELIEST).indices
    return [each.gather(1, likeliest).double() for each in logits]


def engines_weights(importance: str, trainer: Tensor, sampler: Tensor) -> Tensor:
    settings = _core.Settings(json.dumps({"algorithm": {"importance": importance}}))
    now, sampled = trainer.flatten().tolist(), sampler.flatten().tolist()
    losses = _core.response_loss(settings, -1, now, now, sampled)
    return torch.tensor([loss.gradient for loss in losses], dtype=trainer.dtype).view_as(trainer)


def measure(drawn: Tensor, weights: Tensor, logits: Tensor, values: Tensor, noise: Tensor) -> Tensor:
    """The expected gradient along the values, the logits and the noise; then its root mean square."""
    chances = logits.softmax(-1)
    pulls = drawn * weights * (values - (drawn * values).sum(-1, keepdim=True))
    gradient = pulls - pulls.sum(-1, keepdim=True) * chances
    squared_lengths = 1 - 2 * chances + chances.square().sum(-1, keepdim=True)
    spread = (drawn * weights.square() * squared_lengths).sum().sqrt()
    return torch.stack([*((gradient * along).sum() for along in (values, logits, noise)), spread])


def compare(logits: list[Tensor], sharpness: float) -> list[list[object]]:
    exact, noiseless, old, new = logits
    sampler, trainer = (sharpness * old).log_softmax(-1), (sharpness * new).log_softmax(-1)
    under = partial(measure, logits=trainer, values=exact.softmax(-1), noise=new - noiseless)
    fresh = under(trainer.exp(), torch.ones_like(trainer))
    corrections = {f"`{name}`": engines_weights(name, trainer, sampler) for name in ("truncate", "odds")}
    corrections["`(1 - mu) / (1 - p0)`"] = sampler.expm1() / trainer.expm1().clamp(max=-1e-12)
    entropy = -(sampler.exp() * sampler).sum(-1).mean()
    gap = (sampler.exp() * (sampler - trainer).abs()).sum(-1).mean()
    rows: list[list[object]] = []
    for name, weights in corrections.items():
        *alongs, spread = under(sampler.exp(), weights) / fresh
        rows.append([f"{entropy:.2f}", f"{gap:.2f}", name, *(f"{along / spread:.2f}" for along in alongs)])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="an MoE")
    parser.add_argument("data", type=Path)
    parser.add_argument("--prompts", type=int, default=40)
    parser.add_argument("--max-tokens", type=int, default=200)
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.manual_seed(0)

    lines = options.data.read_text(encoding="utf-8").split("\n")[: options.prompts]
    questions = [json.loads(line)["question"] + COMMON["data.prompt_suffix"] for line in lines]
    chats = [[{"role": "user", "content": question}] for question in questions]
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)["input_ids"]
    drawn = hb.Policy.load(options.model, "nvfp4").generate(prompts, max_tokens=options.max_tokens)
    logits = score(options.model, [(prompt, one.tokens) for prompt, one in zip(prompts, drawn, strict=True)])
    print(f"{len(logits[0]):,} tokens. A figure is over the gradient's spread, and 1 for a fresh token.\n")
    titles = [
        "Entropy",
        "Mean gap",
        "Factor",
        "Towards better tokens",
        "Sharpening",
        "Against rounding noise",
    ]
    print(table(titles, [row for sharpness in SHARPNESSES for row in compare(logits, sharpness)]))


if __name__ == "__main__":
    main()
