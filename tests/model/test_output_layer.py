"""Compares weight tying, the output gate, the projection and the adaptive softmax with NumPy and Keras autodiff."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support import create_model
from tf_ptb import Config
from tf_ptb.model import keras_file
from tf_ptb.model.shapes import estimate_parameter_count, get_cluster_ranges

VOCAB_SIZE = 40
HIDDEN_SIZE = 36
TOKEN_COUNTS = np.arange(VOCAB_SIZE)[::-1]
COMBINED_ARCHITECTURE = {
    "adaptive_softmax": 4,
    "tie_weights": True,
    "embedding_size": 7,
    "cell": "gru",
    "gate_outputs": True,
}
ARCHITECTURES = [{"tie_weights": True}, {"gate_outputs": True}, {"adaptive_softmax": 4}, COMBINED_ARCHITECTURE]


def build_model(precision="float32", **overrides):
    config = Config(hidden_size=HIDDEN_SIZE, num_layers=1, init_scale=0.4, **overrides)
    return create_model(config, VOCAB_SIZE, precision, TOKEN_COUNTS if config.unigram_bias else None)


def test_get_cluster_ranges_partitions_vocabulary_in_order():
    for head_size, vocab_size in np.random.default_rng(0).integers([0, 3], [60, 900], size=(200, 2)).tolist():
        id_ranges = get_cluster_ranges(Config(adaptive_softmax=head_size), vocab_size)
        assert [token_id for id_range in id_ranges for token_id in id_range] == list(range(vocab_size))
        expects_tails = head_size > 0 and 2 * head_size <= vocab_size
        assert (len(id_ranges) > 1) == expects_tails


def test_adaptive_softmax_multiplies_head_and_tail_probabilities():
    model = build_model(adaptive_softmax=4)
    features = np.random.default_rng(0).normal(size=HIDDEN_SIZE).astype(np.float32)
    weights = {parameter.name: parameter.variable.numpy() for parameter in model.parameters}

    def compute_exp_logits(layer_name, inputs=features):
        return np.exp(inputs @ weights[f"{layer_name}/kernel"] + weights[f"{layer_name}/bias"])

    # The head has 4 token classes, then one class per tail.
    head = np.concatenate([compute_exp_logits("softmax"), compute_exp_logits("tails")])
    tails = [compute_exp_logits(name, features @ weights[f"{name}_narrowing/kernel"]) for name in ("tail_1", "tail_2")]
    expected = np.concatenate([head[:4], head[4] * tails[0] / sum(tails[0]), head[5] * tails[1] / sum(tails[1])])
    actual = np.exp(model.compute_target_log_probs(tf.constant([features] * VOCAB_SIZE), tf.range(VOCAB_SIZE)))
    np.testing.assert_allclose(actual, expected / head.sum(), rtol=1e-4)
    assert actual.sum() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("overrides", ARCHITECTURES, ids=str)
def test_loss_gradients_and_weights_match_saved_keras_model(overrides, tmp_path):
    model = build_model(**overrides)
    keras_file.save_model(keras_file.build_export_model(model), tmp_path / "model.keras")
    keras_model = keras.saving.load_model(tmp_path / "model.keras")
    assert all(type(layer).__module__.startswith("keras.") for layer in keras_model.layers)

    # No target is in the first tail, ids 4 to 11.
    ids = np.array([[5, 0, 39, 12, 3, 3, 20, 1]], np.int32)
    inputs = ids[:, :-1]
    targets = ids[:, 1:]
    with tf.GradientTape() as tape:
        expected_loss = tf.reduce_sum(tf.nn.sparse_softmax_cross_entropy_with_logits(targets, keras_model(inputs)))
    keras_weights = {
        f"{layer.name}/{weight.name}".removesuffix("/embeddings"): weight
        for layer in keras_model.layers
        for weight in layer.weights
    }
    expected_gradients = {
        name: tf.convert_to_tensor(gradient).numpy()
        for name, gradient in tape.gradient(expected_loss, keras_weights).items()
    }
    if model.architecture.tie_weights:
        tail_layers = model.tails.clusters if model.tails else []
        kernel_gradients = [expected_gradients[f"{layer.name}/kernel"] for layer in [model.softmax, *tail_layers]]
        expected_gradients["embedding"] += np.hstack(kernel_gradients).T

    for precision, tolerance in (("float32", 2e-5), ("bfloat16", 2e-2)):
        training_model = build_model(precision, **overrides)
        with tf.GradientTape() as tape:
            log_probs, _ = training_model(inputs, training_model.initial_state(1), training=True, targets=targets)
            loss = -tf.reduce_sum(log_probs)
        assert float(loss) == pytest.approx(float(expected_loss), rel=tolerance)
        variables = {parameter.name: parameter.variable for parameter in training_model.parameters}
        for name, gradient in tape.gradient(loss, variables).items():
            error = np.linalg.norm(tf.convert_to_tensor(gradient) - expected_gradients[name])
            assert error < tolerance * np.linalg.norm(expected_gradients[name]) + 1e-6, name

    restored_model = build_model(**overrides, seed=1)
    keras_file.load_weights(restored_model, tmp_path / "model.keras")
    np.testing.assert_equal(restored_model.get_parameters(), model.get_parameters())

    excluded_suffixes = ("bias", "narrowing/kernel", "gate/kernel", "projection/kernel", "tails/kernel")
    sizes = [variable.numpy().size for name, _, variable in model.parameters if not name.endswith(excluded_suffixes)]
    assert estimate_parameter_count(model.architecture, VOCAB_SIZE) == sum(sizes)


def test_parameters_have_expected_roles():
    roles = {parameter.name: parameter.role.name for parameter in build_model(**COMBINED_ARCHITECTURE).parameters}
    hidden_matrix_names = {"layer_1/kernel", "layer_1/recurrent_kernel", "projection/kernel", "gate/kernel"}
    assert {name for name, role in roles.items() if role == "HIDDEN_MATRIX"} == hidden_matrix_names
    assert {name for name, role in roles.items() if role == "EMBEDDING"} == {"embedding", "tails/kernel"}
    assert all(name.endswith("/bias") for name, role in roles.items() if role == "BIAS")


@pytest.mark.parametrize("head_size", [0, 4])
def test_unigram_bias_gives_smoothed_token_frequencies_for_zero_features(head_size):
    model = build_model(adaptive_softmax=head_size, unigram_bias=True)
    log_probs = model.compute_target_log_probs(tf.zeros([VOCAB_SIZE, HIDDEN_SIZE]), tf.range(VOCAB_SIZE))
    smoothed_counts = TOKEN_COUNTS + 1
    np.testing.assert_allclose(np.exp(log_probs), smoothed_counts / smoothed_counts.sum(), rtol=1e-5)
