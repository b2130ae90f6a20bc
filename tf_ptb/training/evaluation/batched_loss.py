"""The exact loss of the Keras model on a held-out split, in float32."""

import numpy as np
import tensorflow as tf

from tf_ptb.model import LanguageModel
from tf_ptb.model.kernels.xla import flatten_to_rows

_TOKENS_PER_CHUNK = 500
_CHUNKS_PER_CALL = 40
_PADDING_ID = -1


class LossEvaluator:
    """Evaluates ids in fixed-shape chunks, so that a new text length causes no recompilation."""

    def __init__(self, model: LanguageModel, tokens_per_chunk: int = _TOKENS_PER_CHUNK) -> None:
        self._model = model
        self._tokens_per_chunk = tokens_per_chunk
        self._functions_by_row_count: dict[int, tf.types.experimental.PolymorphicFunction] = {}

    def compute_batched_loss(self, ids: np.ndarray, row_count: int) -> float:
        """Returns the mean loss of `ids`, int32 [tokens], after the first, in nats per token and without spellings.

        `ids` is split into `row_count` rows that each start from a zero state. More rows are faster, and one is exact.
        """
        inputs = _pad_to_multiple(ids[:-1], row_count).reshape(row_count, -1).T
        targets = _pad_to_multiple(ids[1:], row_count).reshape(row_count, -1).T
        return self._compute_nll(inputs, targets) / (len(ids) - 1)

    def _compute_nll(self, inputs: np.ndarray, targets: np.ndarray) -> float:
        """Returns the total negative log-likelihood. `inputs` and `targets` are int32 [T, rows]."""
        row_count = inputs.shape[1]
        state = self._model.initial_state(row_count)
        chunk_length = max(self._tokens_per_chunk // row_count, 1)
        if row_count not in self._functions_by_row_count:
            chunks_spec = tf.TensorSpec([None, chunk_length, row_count], tf.int32)
            signature = [chunks_spec, chunks_spec, tf.TensorSpec.from_tensor(state)]
            self._functions_by_row_count[row_count] = tf.function(self._run_chunks, signature, autograph=False)
        run_chunks = self._functions_by_row_count[row_count]
        input_chunks = _pad_to_multiple(inputs, chunk_length).reshape(-1, chunk_length, row_count)
        target_chunks = _pad_to_multiple(targets, chunk_length).reshape(-1, chunk_length, row_count)
        total_nll = 0.0
        for start in range(0, len(input_chunks), _CHUNKS_PER_CALL):
            end = start + _CHUNKS_PER_CALL
            nll, state = run_chunks(input_chunks[start:end], target_chunks[start:end], state)
            total_nll += float(nll)
        return total_nll

    def _run_chunks(self, inputs: tf.Tensor, targets: tf.Tensor, state: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Builds the graph of `_compute_nll`, for `inputs` and `targets` of int32 [chunks, T, rows]."""

        def run_chunk(index: tf.Tensor, total_nll: tf.Tensor, state: tf.Tensor) -> tuple[tf.Tensor, ...]:
            # tf.maximum replaces the padding with a valid token id.
            chunk_inputs = tf.maximum(inputs[index], 0)
            features, state = self._model.compute_features(chunk_inputs, state, max_length=inputs.shape[1])
            chunk_targets = tf.reshape(targets[index], [-1])
            log_probs = self._model.compute_target_log_probs(flatten_to_rows(features), tf.maximum(chunk_targets, 0))
            masked_log_probs = tf.cast(tf.where(chunk_targets == _PADDING_ID, 0.0, log_probs), tf.float64)
            return index + 1, total_nll - tf.reduce_sum(masked_log_probs), state

        loop_variables = (0, tf.zeros([], tf.float64), state)
        # Two parallel iterations overlap one chunk's softmax with the next chunk's recurrence.
        _, total_nll, state = tf.while_loop(
            lambda index, *_: index < tf.shape(inputs)[0], run_chunk, loop_variables, parallel_iterations=2
        )
        return total_nll, state


def _pad_to_multiple(ids: np.ndarray, multiple: int) -> np.ndarray:
    """Pads the first axis of `ids` with `_PADDING_ID` until its length is divisible by `multiple`."""
    pad_widths = [(0, 0)] * ids.ndim
    pad_widths[0] = (0, -len(ids) % multiple)
    return np.pad(ids, pad_widths, constant_values=_PADDING_ID)
