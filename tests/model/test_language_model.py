import re

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support import ALL_FEATURES_CONFIG, compute_reference_log_probs, create_model
from tf_ptb import Config
from tf_ptb.config import Architecture, Regularization
from tf_ptb.model import LanguageModel
from tf_ptb.model.kernels import softmax


def test_model_carries_state_between_calls_until_reset_states():
    model = create_model(Config(hidden_size=6, batch_size=1, init_scale=0.8), 9)
    ids = np.array([[1, 4, 4, 8, 0, 2]])
    expected = compute_reference_log_probs(model.get_parameters(), ids[0])
    chunked_logits = tf.concat([model(ids[:, :2]), model(ids[:, 2:])], axis=1)
    np.testing.assert_allclose(tf.nn.log_softmax(chunked_logits)[0], expected, atol=1e-5)

    stored_state = model.state.numpy()
    logits, state = model(np.repeat(ids, 3, axis=0), model.initial_state(3))
    np.testing.assert_allclose(tf.nn.log_softmax(logits)[2], expected, atol=1e-5)
    np.testing.assert_allclose(state[:1], stored_state, atol=1e-6)

    assert not np.allclose(model(ids), chunked_logits, atol=1e-3)
    model.reset_states()
    np.testing.assert_allclose(model(ids), chunked_logits, atol=1e-5)


def test_model_round_trips_through_keras_save_and_load_model(tmp_path):
    model = create_model(Config(hidden_size=6, batch_size=1, tie_weights=True, adaptive_softmax=2), 9)
    model.save(tmp_path / "network.keras")
    ids = np.array([[1, 8, 0]])
    np.testing.assert_array_equal(keras.saving.load_model(tmp_path / "network.keras")(ids), model(ids))


def test_initialize_gives_uniform_weights_and_zero_recurrent_biases():
    config = Config(hidden_size=40)
    lstm_bias_shape = (4 * config.hidden_size,)
    for values in create_model(config, 500).get_parameters():
        if values.shape == lstm_bias_shape:
            assert not values.any()
        else:
            assert np.abs(values).max() <= 0.1
            assert values.std() == pytest.approx(0.1 / np.sqrt(3), rel=0.1)


def test_softmax_gives_exact_log_prob_and_gradient_when_probability_underflows():
    features = tf.ones([1, 1])
    kernel = tf.constant([[0.0, 300.0]])
    bias = tf.zeros([2])
    targets = tf.constant([0])
    log_probs = softmax.compute_log_probs(lambda inputs: inputs @ kernel + bias, features, targets)
    assert log_probs.numpy() == pytest.approx([-300])
    with tf.GradientTape() as tape:
        tape.watch(kernel)
        loss = -softmax.compute_log_probs_with_custom_gradient(kernel, bias, features, targets)[0]
    assert np.isfinite(loss)
    np.testing.assert_allclose(tape.gradient(loss, kernel), [[-1, 1]])


def test_layers_and_summary_list_builtin_embedding_lstm_and_dense():
    model = LanguageModel(50, Architecture(hidden_size=6), batch_size=3)
    expected_types = [keras.layers.Embedding, keras.layers.LSTM, keras.layers.LSTM, keras.layers.Dense]
    assert [type(layer) for layer in model.layers] == expected_types

    summary_lines = []
    model.summary(print_fn=summary_lines.append)
    # Each row has a layer type, an output shape and a parameter count.
    rows = re.findall(r"\((\w+)\) +│ \[?\((3, None, \d+)\).*│ +(\d+)", "".join(summary_lines))
    assert rows == [
        ("Embedding", "3, None, 6", "300"),
        ("LSTM", "3, None, 6", "312"),
        ("LSTM", "3, None, 6", "312"),
        ("Dense", "3, None, 50", "350"),
    ]


@pytest.mark.parametrize("overrides", [{}, ALL_FEATURES_CONFIG], ids=["2014", "all_features"])
def test_model_trains_with_keras_compile_and_fit(overrides):
    config = Config(hidden_size=16, num_layers=1, **overrides)
    model = LanguageModel(12, Architecture.from_config(config), Regularization.from_config(config), batch_size=4)
    ids = np.arange(160 * 6).reshape(160, 6) % 12
    targets = (ids + 1) % 12
    model.compile(keras.optimizers.Adam(0.05), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    losses = model.fit(ids, targets, batch_size=4, epochs=2, shuffle=False, verbose=0).history["loss"]
    assert losses[1] < losses[0]
    predictions = model.predict(ids[:4], batch_size=4, verbose=0).argmax(-1)
    assert (predictions == targets[:4]).mean() > 0.9


def test_call_applies_dropout_only_when_training_is_true():
    model = create_model(Config(hidden_size=6, batch_size=1, keep_prob=0.5, init_scale=1), 9)
    ids = np.array([[1, 4, 4, 8]])
    state = model.initial_state(1)
    first_logits, _ = model(ids, state, training=True)
    second_logits, _ = model(ids, state, training=True)
    assert not np.allclose(first_logits, second_logits)

    expected = compute_reference_log_probs(model.get_parameters(), ids[0])
    logits, _ = model(ids, state)
    np.testing.assert_allclose(tf.nn.log_softmax(logits)[0], expected, atol=1e-5)
    target_log_probs, _ = model(ids[:, :-1], state, targets=tf.constant([[4, 4, 8]]))
    np.testing.assert_allclose(target_log_probs[0], expected[range(3), [4, 4, 8]], atol=1e-5)
