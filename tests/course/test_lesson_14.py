"""The step that lesson 14 writes out is the one in helpers."""

import jax
import numpy as np
import optax

import kill_and_resume
from helpers import training


def test_the_templates_step_is_the_stateful_step(lesson_code, digits):
    batch = digits.train.inputs[:16], digits.train.labels[:16]
    start = training.create_stateful_state(kill_and_resume.Model(), optax.sgd(0.1), batch[0])

    def result(step):
        state, metrics = step(start, *batch)
        return state.params, state.batch_stats, metrics

    written_out = result(lesson_code("14", "step")["step"])
    jax.tree.map(np.testing.assert_array_equal, written_out, result(training.stateful_train_step))
