"""Under `fp32`, the engine computes the same function as transformers, and the same gradient as autograd."""

import json

import numpy as np
import pytest
import tiny_models
import torch
from support import open_engine, sampling

from halfbyte import _core

FP32 = {"recipe.preset": "fp32"}
LOG_PROB_TOLERANCE = 1e-4
GRADIENT_TOLERANCE = 1e-4

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = {**YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
WINDOW = {"use_sliding_window": True, "sliding_window": 20}

# These change which tensors there are, or their shapes.
STRUCTURES = {
    **{family: (family, {}) for family in tiny_models.CONFIGS},
    "tied": ("llama", {"tie_word_embeddings": True}),
    "llama-biases": ("llama", {"attention_bias": True}),
    "qwen3-biases": ("qwen3", {"attention_bias": True}),
    "qwen3_moe-biases": ("qwen3_moe", {"attention_bias": True, "tie_word_embeddings": True}),
    "granitemoe-biases": ("granitemoe", {"attention_bias": True, "tie_word_embeddings": True}),
    "mistral-head_dim": ("mistral", {"head_dim": 24, "sliding_window": None}),
    "mixtral-default-kv-heads": ("mixtral", {"num_attention_heads": 16, "num_key_value_heads": ...}),
    "qwen3_5-biases": ("qwen3_5_text", {"attention_bias": True, "linear_conv_kernel_dim": 3}),
    "qwen3_5-layer_types": (
        "qwen3_5_text",
        {"layer_types": ["full_attention", "linear_attention"], "linear_key_head_dim": 5},
    ),
    "no-qkv-bias": ("qwen2_moe", {"qkv_bias": False}),
    "ungrouped": ("llama", {"num_key_value_heads": ...}),
    "one-kv-head": ("qwen2", {"num_key_value_heads": 1}),
    "head_dim": ("llama", {"head_dim": 24}),
    "qwen3-default-head_dim": ("qwen3", {"head_dim": ...}),
    "qwen3_moe-default-head_dim": ("qwen3_moe", {"head_dim": ...}),
    "odd-widths": ("qwen2_moe", {"hidden_size": 40, "moe_intermediate_size": 12, "num_experts": 5}),
    "mlp_only_layers": ("qwen3_moe", {"num_hidden_layers": 3, "mlp_only_layers": [1]}),
    "decoder_sparse_step": ("qwen2_moe", {"num_hidden_layers": 4, "decoder_sparse_step": 2}),
}

# These change only the arithmetic.
FORMULAS = {
    "rope_theta": ("qwen3", {"rope_theta": 1e6}),
    "linear": ("llama", {"rope_scaling": {"type": "linear", "factor": 3.0}}),
    "llama3": ("llama", {"rope_theta": 5e5, "rope_scaling": LLAMA3}),
    "yarn": ("qwen3_moe", {"rope_scaling": YARN}),
    "yarn-ramp": ("qwen2", {"rope_scaling": {**YARN, "beta_fast": 4, "beta_slow": 0.5, "truncate": False}}),
    "yarn-gain": ("qwen3", {"rope_scaling": {**YARN, "attention_factor": 1.4}}),
    "yarn-mscale": ("llama", {"rope_scaling": {**YARN, "mscale": 2.0, "mscale_all_dim": 0.5}}),
    "yarn-whole-context": ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4.0}}),
    "rms_norm_eps": ("qwen3", {"rms_norm_eps": 0.05}),
    "embedding_multiplier": ("granite", {"embedding_multiplier": ...}),
    "attention_multiplier": ("granitemoe", {"attention_multiplier": ...}),
    "residual_multiplier": ("granitemoe", {"residual_multiplier": ...}),
    "logits_scaling": ("granite", {"logits_scaling": ...}),
    "mistral-window": ("mistral", {"sliding_window": 7}),
    "mixtral-window": ("mixtral", {"sliding_window": 66}),
    "qwen2-window": ("qwen2", {**WINDOW, "max_window_layers": 1}),
    "qwen2_moe-window": ("qwen2_moe", WINDOW),
    "qwen3-window": ("qwen3", {**WINDOW, "layer_types": ["sliding_attention", "full_attention"]}),
    "qwen3_moe-window": ("qwen3_moe", WINDOW),
    "partial_rotary_factor": ("qwen3_5_text", {"partial_rotary_factor": 0.5}),
    "gemma-rope_scaling": ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "gemma-local-base": ("gemma3_text", {"rope_local_base_freq": 100.0}),
    "swiglu_alpha": ("gpt_oss", {"swiglu_alpha": 1.1}),
    "renormalized": ("qwen2_moe", {"norm_topk_prob": True}),
    "not-renormalized": ("qwen3_moe", {"norm_topk_prob": ...}),
    "top-1": ("qwen2_moe", {"num_experts_per_tok": 1}),
    "all-experts": ("qwen3_moe", {"num_experts_per_tok": 6}),
}
VARIANTS = STRUCTURES | FORMULAS


@pytest.mark.parametrize("variant", VARIANTS)
def test_log_probs_match(variant, tmp_path):
    family, changes = VARIANTS[variant]
    model = tiny_models.make(family, **changes)
    model.save_pretrained(tmp_path)

    def gap_under(config=None):
        if config:
            (tmp_path / "config.json").write_text(json.dumps(config))
        return tiny_models.largest_gap(open_engine(tmp_path, FP32), model)

    as_saved, as_written = gap_under(), gap_under(tiny_models.config_of(family, **changes))
    print(f"log-probs: {max(as_saved, as_written):.1e}")
    assert as_saved < LOG_PROB_TOLERANCE
    assert as_written < LOG_PROB_TOLERANCE
    if variant in FORMULAS:
        assert gap_under(tiny_models.config_of(family)) > 100 * LOG_PROB_TOLERANCE


@pytest.mark.parametrize("family", ["granitemoe", "mixtral", "qwen3_moe"])
def test_experts_load_under_the_names_that_transformers_has_in_memory(family, tmp_path):
    model = tiny_models.make(family)
    model.save_pretrained(tmp_path, save_original_format=False)
    assert tiny_models.largest_gap(open_engine(tmp_path, FP32), model) < LOG_PROB_TOLERANCE


def test_linear_rope_scaling_lengthens_the_context(tmp_path):
    scaling = {"type": "linear", "factor": 2.0}
    model = tiny_models.make("llama", max_position_embeddings=64, rope_scaling=scaling)
    model.save_pretrained(tmp_path)
    engine = open_engine(tmp_path, FP32)
    assert _core.max_positions(tmp_path) == 128
    assert tiny_models.largest_gap(engine, model) < LOG_PROB_TOLERANCE


def test_the_temperature_divides_the_logits(tmp_path):
    model = tiny_models.make("qwen3")
    model.save_pretrained(tmp_path)
    assert tiny_models.largest_gap(open_engine(tmp_path, FP32), model, temperature=0.6) < LOG_PROB_TOLERANCE


@pytest.mark.parametrize("family", tiny_models.CONFIGS)
def test_greedy_decoding_matches_and_stops_at_the_same_token(family, tmp_path):
    model = tiny_models.make(family)
    prompt = tiny_models.batch()[0][0]

    def greedy():
        tokens = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=12)
        return tokens[0, len(prompt) :].tolist()

    model.generation_config.eos_token_id = None
    model.generation_config.eos_token_id = [100, greedy()[8]]
    model.save_pretrained(tmp_path)
    (rollout,) = open_engine(tmp_path, FP32).generate([prompt], sampling(temperature=0, max_tokens=12))
    assert rollout.response == greedy()
    assert not rollout.truncated


def loss_of(model):
    return -torch.cat(tiny_models.log_probs(model, *tiny_models.batch())).mean()


@pytest.mark.parametrize(
    "variant", [*STRUCTURES, "yarn", "mistral-window", "renormalized", "not-renormalized"]
)
def test_gradients_match_however_the_batch_is_cut(variant, tmp_path):
    family, changes = VARIANTS[variant]
    model = tiny_models.make(family, **changes)
    model.save_pretrained(tmp_path)
    loss = loss_of(model)
    loss.backward()
    expected = tiny_models.by_checkpoint_name(
        ((name, p.grad) for name, p in model.named_parameters()), family
    )

    # One batch; a group cut in two; and no sharing at all.
    for tokens, recompute in [(1024, "off"), (1024, "on"), (90, "on"), (1, "off")]:
        settings = {**FP32, "engine.micro_batch_tokens": tokens, "engine.recompute": recompute}
        engine = open_engine(tmp_path, settings, training=True, poison=True)
        assert engine.accumulate_likelihood(*tiny_models.batch()) == pytest.approx(loss.item(), abs=1e-5)
        error, name = tiny_models.worst(tiny_models.relative_errors(engine.gradients(), expected))
        print(f"gradients: {error:.1e}")
        assert error < GRADIENT_TOLERANCE, (name, tokens, recompute)


def test_clipped_adamw_steps_match(tmp_path):
    model = tiny_models.make("qwen3_moe")
    model.save_pretrained(tmp_path)
    settings = {"optimizer.weight_decay": 0.5, "optimizer.clip_norm": 0.5, "optimizer.epsilon": 1e-5}
    engine = open_engine(tmp_path, FP32 | settings, training=True)
    start = engine.masters()
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.5},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-3, betas=(0.9, 0.98), eps=1e-5)
    learner, (prompts, completions) = _core.Learner(engine), tiny_models.batch()
    weights = [np.full(len(each), 1 / sum(map(len, completions)), np.float32) for each in completions]
    for _ in range(3):
        optimizer.zero_grad()
        loss_of(model).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item()
        optimizer.step()
        learner.backward(prompts, completions, weights, 1.0)
        assert norm > 0.5
        assert learner.step(1e-3) == pytest.approx(norm, rel=1e-4)
    ours, theirs = engine.masters(), tiny_models.by_checkpoint_name(model.named_parameters())
    for name, before in start.items():
        np.testing.assert_allclose(ours[name] - before, theirs[name] - before, atol=3e-6, err_msg=name)
