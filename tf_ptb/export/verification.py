"""Checks a converted graph against the Keras model."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tf_ptb.errors import UsageError
from tf_ptb.inference.session import Session
from tf_ptb.model import LanguageModel

_SAMPLED_TOKEN_COUNT = 200
_QUICK_CHECK_BATCH_SIZE = 32
# Limits on the mean KL divergence between the predictions of the model and of the graph, in nats per token.
_FLOAT32_KL_TOLERANCE = 1e-5
_INT8_KL_TOLERANCE = 0.03

# Takes ids, int32 [1, 1], and a state, [1, S]. Returns log-probabilities, [1, 1, V], and the next state.
type StepFunction = Callable[[np.ndarray, np.ndarray], list[np.ndarray]]


def verify_export(model: LanguageModel, eos_id: int, run_exported_step: StepFunction, quantized: bool) -> None:
    """Compares the two on a text that is sampled from the model, with each carrying its own hidden state."""
    run_model_step = tf.function(model.decode_step, autograph=False)
    rng = np.random.default_rng(0)
    ids = np.array([eos_id], np.int32)
    model_state = export_state = model.initial_state(1).numpy()
    divergences = []
    for _ in range(_SAMPLED_TOKEN_COUNT):
        expected, model_state = (tensor.numpy() for tensor in run_model_step(ids, model_state))
        actual, export_state = run_exported_step(ids[None], export_state)
        divergences.append(_compute_kl_divergence(expected, actual[0]))
        probabilities = np.exp(expected[0].astype(np.float64))
        ids = rng.choice(len(probabilities), 1, p=probabilities / probabilities.sum()).astype(np.int32)
    _check_divergence(float(np.mean(divergences)), quantized)


def verify_inference_graph(model: LanguageModel, session: Session) -> None:
    """Compares two steps of a random batch. It needs no tracing, so training can afford it after every epoch."""
    rng = np.random.default_rng(0)
    model_state = graph_state = model.initial_state(_QUICK_CHECK_BATCH_SIZE).numpy()
    for ids in rng.integers(model.vocab_size, size=(2, _QUICK_CHECK_BATCH_SIZE), dtype=np.int32):
        expected, model_state = (
            tensor.numpy() for tensor in model.decode_step(tf.constant(ids), tf.constant(model_state))
        )
        actual, graph_state = session.decode_step(ids, graph_state)
        _check_divergence(_compute_kl_divergence(expected, actual), quantized=False)


def _compute_kl_divergence(expected: np.ndarray, actual: np.ndarray) -> float:
    """Returns the mean KL(expected || actual) of two batches of log-probabilities, [B, V]."""
    log_ratios = (actual - expected).astype(np.float64)
    # The generalized KL divergence is non-negative even if the actual probabilities do not sum to 1.
    return float(np.sum(np.exp(expected, dtype=np.float64) * (np.expm1(log_ratios) - log_ratios)) / len(expected))


def _check_divergence(divergence: float, quantized: bool) -> None:
    tolerance = _INT8_KL_TOLERANCE if quantized else _FLOAT32_KL_TOLERANCE
    if not divergence < tolerance:  # Also rejects NaN.
        hint = " Export without --quantize." if quantized else ""
        raise UsageError(
            f"The converted graph differs from the model and was discarded: the mean KL divergence is "
            f"{divergence:.2g} nats per token, and must be below {tolerance:g}.{hint}"
        )
