"""Compares AdamW and Muon with the Keras implementations."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.reference_model import compute_relative_error
from tf_ptb import Config
from tf_ptb.model.language_model import Parameter, ParameterRole
from tf_ptb.training.optimizers import Optimizer

LEARNING_RATE = 0.01
WEIGHT_DECAY = 0.3
GRADIENT_SCALE = 0.5
STEP_COUNT = 4


def apply_gradient(optimizer, gradient, step):
    optimizer.apply_gradients(
        [tf.constant(gradient)], tf.constant(GRADIENT_SCALE), tf.constant(LEARNING_RATE), tf.constant(step)
    )


def compute_weight_deltas(optimizer_name, role, shape, reference, block_count=1, **overrides):
    """Returns the change in one weight matrix over STEP_COUNT steps, with tf_ptb's optimizer and with `reference`.

    `reference` is a Keras optimizer, which receives the matrix as `block_count` blocks of rows.
    """
    rng = np.random.default_rng(0)
    initial_weights, *gradients = rng.normal(size=(1 + STEP_COUNT, *shape)).astype(np.float32)
    variable = tf.Variable(initial_weights)
    reference_variables = [keras.Variable(block) for block in np.split(initial_weights, block_count)]
    config = Config(optimizer=optimizer_name, weight_decay=WEIGHT_DECAY, **overrides)
    optimizer = Optimizer(config, [Parameter("weights", role, variable)], "float32")
    for step, gradient in enumerate(gradients):
        apply_gradient(optimizer, gradient, step)
        gradient_blocks = [tf.constant(block) for block in np.split(GRADIENT_SCALE * gradient, block_count)]
        reference.apply(gradient_blocks, reference_variables)
    reference_weights = np.concatenate([block.numpy() for block in reference_variables])
    return variable.numpy() - initial_weights, reference_weights - initial_weights


@pytest.mark.parametrize(
    ("optimizer_name", "role", "expected_weight_decay"),
    [
        ("adamw", ParameterRole.HIDDEN_MATRIX, WEIGHT_DECAY),
        ("muon", ParameterRole.EMBEDDING, WEIGHT_DECAY),
        ("muon", ParameterRole.BIAS, 0.0),
    ],
)
def test_adamw_matches_keras_and_excludes_biases_from_weight_decay(optimizer_name, role, expected_weight_decay):
    reference = keras.optimizers.AdamW(LEARNING_RATE, expected_weight_decay)
    actual, expected = compute_weight_deltas(optimizer_name, role, (2, 9), reference)
    assert compute_relative_error(actual, expected) < 1e-4


def test_adamw_matches_keras_with_custom_betas():
    betas = {"beta_1": 0.5, "beta_2": 0.8}
    reference = keras.optimizers.AdamW(LEARNING_RATE, WEIGHT_DECAY, **betas)
    actual, expected = compute_weight_deltas("adamw", ParameterRole.EMBEDDING, (2, 9), reference, **betas)
    assert compute_relative_error(actual, expected) < 1e-4


@pytest.mark.parametrize(("shape", "block_count"), [((6, 20), 1), ((20, 6), 1), ((128, 70), 2)])
def test_muon_matches_keras_on_each_row_block(shape, block_count):
    reference = keras.optimizers.Muon(LEARNING_RATE, weight_decay=WEIGHT_DECAY, momentum=0.85, ns_steps=3, rms_rate=0.4)
    actual, expected = compute_weight_deltas("muon", ParameterRole.HIDDEN_MATRIX, shape, reference, block_count)
    assert compute_relative_error(actual, expected) < 1e-4


@pytest.mark.parametrize("rank", [1, 4, 64])
def test_muon_in_bfloat16_approximates_float32_at_any_gradient_rank(rank):
    rng = np.random.default_rng(0)
    gradient = (rng.normal(size=(64, rank)) @ rng.normal(size=(rank, 500))).astype(np.float32)
    updates = {}
    for precision in ("float32", "bfloat16"):
        variable = tf.Variable(tf.zeros(gradient.shape))
        parameters = [Parameter("weights", ParameterRole.HIDDEN_MATRIX, variable)]
        apply_gradient(Optimizer(Config(optimizer="muon"), parameters, precision), gradient, step=0)
        updates[precision] = variable.numpy()
    assert compute_relative_error(updates["float32"], updates["bfloat16"]) < 0.2
