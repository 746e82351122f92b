"""Small models of the families that keep a state besides their pages."""

from support import make_model

SMALL = {"architectures": None, "num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 64}
SMALL |= {"num_attention_heads": 2, "num_experts": 4, "max_position_embeddings": 1024}
SMALL |= {"tie_word_embeddings": True}  # So that it repeats itself, and many drafts are right.
_WINDOW = {"sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"]}
_DELTA = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "full_attention_interval": 2}
_DELTA |= {"linear_key_head_dim": 16, "linear_value_head_dim": 32, "shared_expert_intermediate_size": 32}
CONFIGS = {
    "qwen3_5_moe_text": {**_DELTA, "head_dim": 256},
    "gemma3_text": {**_WINDOW, "head_dim": 256, "initializer_range": 0.02, "tie_word_embeddings": False},
    "gpt_oss": _WINDOW,
    "mistral": {"sliding_window": 40},  # Its pages hold nothing.
}


def make_stateful_model(folder, family):
    return make_model(folder, **{**SMALL, "model_type": family, **CONFIGS[family]})
