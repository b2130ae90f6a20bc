import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.reference_model import REFERENCE_LAYERS, compute_relative_error
from tf_ptb.model import RecurrentStack


def test_elman_stack_matches_documented_example():
    stack = RecurrentStack(2, cell="rnn")
    stack.build((None, None, 1))
    stack.set_weights([np.array([[0.8, 0.1]]), np.array([[0.2, 0.4], [0.7, 0.3]]), np.array([0.2, 0.1])])
    outputs, _ = stack(np.array([[[0.8], [0.1]]]), [(np.array([[0.3, 0.6]]),)])
    np.testing.assert_allclose(outputs[0], [[0.86678393, 0.44624361], [0.64443809, 0.5303174]], atol=1e-6)
    np.testing.assert_allclose(outputs[0].numpy() @ [0.5, 0.5] + 0.1, [0.75651377, 0.68737775], atol=1e-6)


@pytest.mark.parametrize("cell", REFERENCE_LAYERS)
def test_step_matches_call_on_full_sequence(cell):
    stack = RecurrentStack(2, num_layers=2, cell=cell)
    inputs = np.random.default_rng(0).normal(size=(1, 3, 4))
    outputs, final_state = stack(inputs)
    state = None
    for t in range(3):
        output, state = stack.step(inputs[:, t], state)
        np.testing.assert_allclose(output, outputs[:, t], atol=1e-6)
    np.testing.assert_allclose(state, final_state, atol=1e-6)
    np.testing.assert_array_equal(outputs[:, -1], final_state[-1][0])


@pytest.mark.parametrize("training", [False, True], ids=["autodiff", "custom_gradient"])
@pytest.mark.parametrize("cell", REFERENCE_LAYERS)
def test_stack_outputs_and_gradients_match_builtin_keras_layer(cell, training):
    rng = np.random.default_rng(0)

    def sample_normal(*shape):
        return tf.constant(rng.normal(scale=0.5, size=shape), tf.float32)

    stack = RecurrentStack(5, cell=cell)
    keras_layer = REFERENCE_LAYERS[cell](5, return_sequences=True, return_state=True)
    inputs = sample_normal(9, 4, 3)
    state_parts = 2 if cell in ("lstm", "cifg") else 1
    state = [sample_normal(9, 5) for _ in range(state_parts)]
    for layer in (stack, keras_layer):
        layer.build(inputs.shape)
    keras_layer.set_weights([sample_normal(*weight.shape).numpy() for weight in keras_layer.weights])
    stack.set_weights(keras_layer.get_weights())
    cotangents = [sample_normal(9, 4, 5), *(sample_normal(9, 5) for _ in state)]

    def compute_outputs_and_gradients(layer, call_layer):
        with tf.GradientTape() as tape:
            tape.watch([inputs, state])
            outputs = tf.nest.flatten(call_layer())
        return outputs + tape.gradient(outputs, [inputs, *state, *layer.weights], cotangents)

    actual = compute_outputs_and_gradients(stack, lambda: stack(inputs, [tuple(state)], training=training))
    expected = compute_outputs_and_gradients(keras_layer, lambda: keras_layer(inputs, initial_state=state))
    assert max(compute_relative_error(*pair) for pair in zip(actual, expected, strict=True)) < 1e-5


def test_functional_model_with_stack_round_trips_through_keras_save_and_load_model(tmp_path):
    features = keras.Input((None, 3))
    model = keras.Model(features, RecurrentStack(4, 2, "gru")(features)[0])
    model.save(tmp_path / "model.keras")
    inputs = np.ones((2, 5, 3))
    np.testing.assert_array_equal(keras.saving.load_model(tmp_path / "model.keras")(inputs), model(inputs))
