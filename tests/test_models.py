import jax
import numpy as np
import pytest

from helpers import models


def test_the_transformer_cannot_see_ahead():
    model, tokens = models.Transformer(width=8, layers=1), np.array([[1, 2, 3], [1, 2, 9]])
    logits, _ = jax.jit(model.init_with_output)(jax.random.key(0), tokens)
    np.testing.assert_allclose(logits[0, :2], logits[1, :2], atol=1e-6)
    assert not np.allclose(logits[0, 2], logits[1, 2])


def test_the_transformer_refuses_a_sequence_past_its_positions():
    with pytest.raises(ValueError, match="max_length is 4"):
        models.Transformer(max_length=4).init(jax.random.key(0), np.zeros((1, 5), int))
