"""A GPU agrees with the CPU within a tolerance. Run with `-s` to see the figures.

The devices sum in different orders, so a BF16 activation now and then differs in its last bit, and may flip a
code or a route. Means and whole-model norms are bounded, because any one token may meet such a flip.
"""

import numpy as np
import pytest
import tiny_models
from support import open_engine

# The mean gap between log-probs in nats, and the relative error of the whole gradient.
TOLERANCES = {"bf16": (0.01, 0.03), "mxfp8": (0.025, 0.05), "nvfp4": (0.045, 0.09)}


def measure(folder, recipe, device):
    engine = open_engine(folder, {"recipe.preset": recipe, "engine.device": device}, training=True)
    engine.accumulate_likelihood(*tiny_models.batch())
    gradient = np.concatenate([values.ravel() for values in engine.gradients().values()])
    return engine.published(), np.concatenate(engine.score(*tiny_models.batch())), gradient


@pytest.mark.parametrize("recipe", TOLERANCES)
@pytest.mark.parametrize("family", tiny_models.CONFIGS)
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_log_probs_and_gradients_agree_with_the_cpu(device, family, recipe, tmp_path):
    model = tiny_models.make(family, tie_word_embeddings=False)  # Or the next line would scale the logits.
    model.model.embed_tokens.weight.data *= 16  # A stream that outweighs each branch damps the flips.
    model.save_pretrained(tmp_path)
    weights, log_probs, gradient = measure(tmp_path, recipe, device)
    cpu_weights, cpu_log_probs, cpu_gradient = measure(tmp_path, recipe, "cpu")
    gaps = np.abs(log_probs - cpu_log_probs)
    error = tiny_models.relative_error(gradient, cpu_gradient)
    print(
        f"{family} {recipe}: log-prob gap mean {gaps.mean():.4f}, max {gaps.max():.4f}; gradient {error:.4f}"
    )
    np.testing.assert_equal(weights, cpu_weights)
    assert gaps.mean() < TOLERANCES[recipe][0]
    assert error < TOLERANCES[recipe][1]
