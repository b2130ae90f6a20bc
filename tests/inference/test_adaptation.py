"""Dynamic evaluation and the neural cache."""

import numpy as np
import pytest
import tensorflow as tf

from tests.reference_model import ReferenceModel
from tests.support import generate_corpus_text, run_command_in_process, snapshot_directory, write_text
from tf_ptb.inference.perplexity import evaluate_stream
from tf_ptb.model.language_model import ParameterRole
from tf_ptb.text.vocabulary import EncodedText, TextStats
from tf_ptb.training.evaluation import adaptation, dynamic_evaluation, neural_cache
from tf_ptb.training.evaluation.dynamic_evaluation import BPTT_LENGTH, DynamicEvaluator
from tf_ptb.training.evaluation.neural_cache import NeuralCache


def run_static_evaluation(network, ids):
    """Returns the features and the target log-probabilities, each with len(ids) - 1 rows."""
    features, _ = network.compute_features(tf.constant(ids[:-1, None]), network.initial_state(1))
    features = features[:, 0]
    return features, network.compute_target_log_probs(features, ids[1:])


def run_dynamic_evaluation(network, ids):
    features, log_probs, _ = DynamicEvaluator(network).score_tokens(ids[:-1], ids[1:], network.initial_state(1))
    return features, log_probs


def compute_uncached_and_cached_log_probs(run_evaluation, network, ids):
    features, log_probs = run_evaluation(network, ids)
    cached_log_probs = NeuralCache(features.shape[1]).rescore_tokens(features, ids[1:], log_probs)
    return log_probs.numpy(), cached_log_probs.numpy()


def compute_window_losses(run_evaluation, network, ids, window_count):
    _, log_probs = run_evaluation(network, ids)
    return -log_probs.numpy()[: window_count * BPTT_LENGTH].reshape(window_count, -1).sum(axis=1)


@pytest.fixture
def ids(model):
    return np.random.default_rng(0).integers(len(model.vocabulary), size=3 * BPTT_LENGTH + 8, dtype=np.int32)


@pytest.mark.parametrize("run_evaluation", [run_static_evaluation, run_dynamic_evaluation])
def test_log_probs_do_not_depend_on_later_tokens(model, ids, run_evaluation):
    modified_ids = np.concatenate([ids[:30], (ids[30:] + 1) % len(model.vocabulary)])
    original_outputs = compute_uncached_and_cached_log_probs(run_evaluation, model.network, ids)
    modified_outputs = compute_uncached_and_cached_log_probs(run_evaluation, model.network, modified_ids)
    for original, modified in zip(original_outputs, modified_outputs, strict=True):
        np.testing.assert_allclose(modified[:29], original[:29], rtol=1e-6)
        assert abs(modified[29] - original[29]) > 1e-3


def test_next_token_probabilities_sum_to_one_with_and_without_cache(model, ids):
    # The sum would exceed 1 if a target could attend to its own cache entry.
    last_log_probs = []
    for token_id in range(len(model.vocabulary)):
        extended_ids = np.append(ids, np.int32(token_id))
        uncached, cached = compute_uncached_and_cached_log_probs(run_static_evaluation, model.network, extended_ids)
        last_log_probs.append([uncached[-1], cached[-1]])
    assert np.exp(last_log_probs).sum(axis=0) == pytest.approx([1, 1], abs=1e-5)


def test_dynamic_evaluation_matches_rmsprop_on_reference_model(model, ids):
    # The window is repeated so that adaptation changes the loss.
    ids = np.tile(ids[:BPTT_LENGTH], 4)
    initial_weights = model.network.get_parameters()
    reference = ReferenceModel(initial_weights, "lstm", 1)
    embedding_and_softmax_indices = (0, len(initial_weights) - 2)
    second_moments = [0.0] * len(initial_weights)
    expected_losses = []
    for step in (1, 2, 3):
        loss, gradients = reference.compute_loss_and_gradients(
            ids[None, (step - 1) * BPTT_LENGTH : step * BPTT_LENGTH + 1]
        )
        expected_losses.append(loss)
        for index, weights in enumerate(reference.model.trainable_weights):
            if weights.ndim == 1:  # Biases are not adapted.
                continue
            role = ParameterRole.EMBEDDING if index in embedding_and_softmax_indices else ParameterRole.HIDDEN_MATRIX
            learning_rate, epsilon = dynamic_evaluation._RMSPROP_CONFIGS[role]
            gradient = gradients[index] / BPTT_LENGTH
            second_moments[index] = 0.999 * second_moments[index] + 0.001 * gradient**2
            update = learning_rate * gradient / (np.sqrt(second_moments[index] / (1 - 0.999**step)) + epsilon)
            decay = dynamic_evaluation._DECAY_TO_INITIAL_WEIGHTS * (initial_weights[index] - weights.numpy())
            weights.assign_add(decay - update)
    dynamic_losses = compute_window_losses(run_dynamic_evaluation, model.network, ids, window_count=3)
    static_losses = compute_window_losses(run_static_evaluation, model.network, ids, window_count=3)
    np.testing.assert_allclose(dynamic_losses, expected_losses, rtol=1e-5)
    assert dynamic_losses[2] != pytest.approx(static_losses[2], rel=1e-4)


@pytest.mark.parametrize("tokens_per_chunk", [BPTT_LENGTH, 500])
def test_neural_cache_matches_per_token_loop_for_any_chunk_size(model, ids, tokens_per_chunk, monkeypatch):
    cache_size = 20
    monkeypatch.setattr(neural_cache, "_CACHE_SIZE", cache_size)
    targets = ids[1:]
    features, log_probs = (tensor.numpy() for tensor in run_dynamic_evaluation(model.network, ids))
    features = features / np.linalg.norm(features, axis=1, keepdims=True)
    probabilities = np.exp(log_probs)
    for index in range(1, len(targets)):
        history = slice(max(index - cache_size, 0), index)
        attention_weights = np.exp(neural_cache._INVERSE_TEMPERATURE * features[history] @ features[index])
        cache_probability = attention_weights[targets[history] == targets[index]].sum() / attention_weights.sum()
        probabilities[index] += neural_cache._INTERPOLATION_WEIGHT * (cache_probability - probabilities[index])
    blocks = (EncodedText(block_ids, TextStats(1, 0, 0)) for block_ids in np.split(ids, [13, 47]))
    monkeypatch.setattr(adaptation, "CHUNK_LENGTH", tokens_per_chunk)
    scorer = adaptation.create_adaptive_scorer(model.network)
    evaluation = evaluate_stream(model._bundle, blocks, adaptive_scorer=scorer, window_length=tokens_per_chunk)
    assert evaluation.perplexity == pytest.approx(np.exp(-np.log(probabilities).mean()), rel=1e-4)


def test_adapted_evaluation_is_labelled_and_does_not_modify_model_or_run_directory(run, model, tmp_path):
    text = "boats paints Zoë baker\n" * 30
    initial_snapshot = snapshot_directory(run)
    initial_perplexity = model.perplexity(generate_corpus_text(9))
    evaluation = model.evaluate(text, adapt=True)
    assert evaluation.adapted
    assert evaluation.perplexity < model.perplexity(text) / 2
    text_path = write_text(tmp_path / "text.txt", text)
    metric_name, metric_value, *_ = run_command_in_process("evaluate", run, text_path, "--adapt").stdout.split()
    assert metric_name == "adapted_perplexity"
    assert float(metric_value) == pytest.approx(evaluation.perplexity, rel=1e-4)
    assert model.perplexity(generate_corpus_text(9)) == initial_perplexity
    assert snapshot_directory(run) == initial_snapshot
