"""Tiny models made by transformers, batches for them, and their log-probs."""

import copy
import json

import numpy as np
import torch
import transformers

# Each config is spelled as transformers 4 wrote it.
_DENSE = {
    "vocab_size": 101,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
_SPARSE = {**_DENSE, "num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_WIDE_EXPERTS = {**_DENSE, "num_local_experts": 6, "num_experts_per_tok": 2}
_MULTIPLIERS = {
    "embedding_multiplier": 12.0,
    "attention_multiplier": 0.4,
    "residual_multiplier": 0.22,
    "logits_scaling": 1.5,
}
_HYBRID = {
    "head_dim": 32,
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
_GEMMA = {"head_dim": 32, "sliding_window_pattern": 2, "query_pre_attn_scalar": 20, "pad_token_id": None}
CONFIGS = {
    "gemma3_text": {**_DENSE, **_GEMMA, "sliding_window": 9},
    "gpt_oss": {**_WIDE_EXPERTS, "head_dim": 16, "sliding_window": 9, "swiglu_limit": 1.5},
    "granite": _DENSE | _MULTIPLIERS,
    "granitemoe": _WIDE_EXPERTS | _MULTIPLIERS,
    "mistral": _DENSE,
    "mixtral": _WIDE_EXPERTS,
    "llama": _DENSE,
    "qwen2": _DENSE,
    "qwen3": {**_DENSE, "head_dim": 32},
    "qwen2_moe": {**_SPARSE, "shared_expert_intermediate_size": 64},
    "qwen3_moe": {**_SPARSE, "head_dim": 32, "norm_topk_prob": True},
    "qwen3_5_text": _DENSE | _HYBRID,
    "qwen3_5_moe_text": {**_SPARSE, **_HYBRID, "shared_expert_intermediate_size": 64},
}

transformers.logging.disable_progress_bar()


def config_of(family, **changes):
    """A change to `...` leaves the field out."""
    config = {"model_type": family, **CONFIGS[family], **changes}
    return {key: copy.deepcopy(value) for key, value in config.items() if value is not ...}


def make(family, **changes):
    config = transformers.AutoConfig.for_model(**config_of(family, **changes))
    return randomized(transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32))


def randomized(model):
    """Norms, biases and attention are far from their neutral values, so that a mistake in any one shows."""
    is_centred = model.config.model_type.startswith(("gemma", "qwen3_5"))
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        mean = 1.0 if "norm" in name and (not is_centred or "linear_attn" in name) else 0.0
        mean = -2.0 if name.endswith("A_log") else mean  # So that a state lasts for many tokens.
        deviation = 0.3 if parameter.ndim == 1 else parameter.shape[-1] ** -0.5
        parameter.data.normal_(mean, deviation, generator=generator)
    return model.eval()


def load(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model.eval()


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def batch():
    """Prompts and completions: neighbours that share a prompt, a single token of each, and several pages."""
    random = np.random.default_rng(0)
    prompts, completions = [], []
    for prompt_length, lengths in [(70, [9, 1, 23]), (1, [5]), (13, [66, 4])]:
        prompt = random.integers(101, size=prompt_length).tolist()
        prompts += [prompt] * len(lengths)
        completions += [random.integers(101, size=length).tolist() for length in lengths]
    return prompts, completions


def log_probs(model, prompts, completions, temperature=1.0):
    """A tensor for each completion, from a pass of its own."""
    results = []
    for prompt, completion in zip(prompts, completions, strict=True):
        logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
        results.append((logits / temperature).log_softmax(-1)[range(len(completion)), completion])
    return results


@torch.no_grad()
def largest_gap(engine, model, temperature=1.0):
    ours = np.concatenate(engine.score(*batch(), temperature))
    return np.abs(ours - torch.cat(log_probs(model, *batch(), temperature)).numpy()).max()


def by_checkpoint_name(tensors, family=None):
    """Cuts transformers' stacked experts into the tensors of a checkpoint."""
    named = {}
    is_numbered = family in ("granitemoe", "mixtral")
    gate, up, down = ("w1", "w3", "w2") if is_numbered else ("gate_proj", "up_proj", "down_proj")
    for name, tensor in tensors:
        if is_numbered:
            name = name.replace(".mlp.", ".block_sparse_moe.").replace("router.", "router.layer.")
        module, leaf = name.rsplit(".", 1)
        if not module.endswith(".experts") or leaf.endswith("bias"):
            named[name] = tensor.detach().numpy().copy()
            continue
        projections = [gate, up] if leaf == "gate_up_proj" else [down]
        if family == "gpt_oss":
            projections, tensor = [leaf], tensor.transpose(1, 2)
        for expert, matrix in enumerate(tensor.detach()):
            for projection, part in zip(projections, matrix.chunk(len(projections)), strict=True):
                named[f"{module}.{expert}.{projection}.weight"] = part.numpy().copy()
    return named


def relative_error(actual, expected):
    """In the Euclidean norm."""
    return float(np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-30))


def relative_errors(actual, expected):
    assert actual.keys() == expected.keys()
    return {name: relative_error(actual[name], expected[name]) for name in expected}


def worst(errors):
    """The largest error and its name. NaN counts as largest."""
    return max((np.nan_to_num(error, nan=np.inf), name) for name, error in errors.items())
