"""TensorFlow graphs that run the model over many variable-length sequences, each from a given initial state."""

from typing import Any, NamedTuple

import tensorflow as tf

from tf_ptb.export.saved_model.array_ops import create_dynamic_array
from tf_ptb.model import LanguageModel
from tf_ptb.model.kernels.xla import flatten_to_rows

INT32_VECTOR_SPEC = tf.TensorSpec([None], tf.int32)
_ROWS_PER_BATCH = 512
# Bounds the memory for logits, regardless of the sequence lengths.
_TOKENS_PER_CHUNK = 512


class DecoderState(NamedTuple):
    """The state of the decoder at the end of N sequences."""

    last_ids: tf.Tensor  # int32 [N]: the last token, which is the model's next input
    rnn_states: tf.Tensor  # [N, S]: the RNN state before that token

    def gather_rows(self, rows: tf.Tensor) -> DecoderState:
        """Gathers the states at the indices `rows`."""
        return DecoderState(tf.gather(self.last_ids, rows), tf.gather(self.rnn_states, rows))


class ForwardOutputs(NamedTuple):
    """The outputs of a forward pass. An output that was not requested is not computed, and is None."""

    target_log_probs: tf.Tensor | None  # float32 [tokens]
    final_states: DecoderState | None  # One row per sequence.


class BatchRunner:
    """Runs a model over batches of sequences.

    `score_sequences` returns the target log-probabilities, and `prefill_sequences` the final states. Both take:
        ids: int32 [tokens], N concatenated sequences.
        lengths: int32 [N].
        initial_states: a `DecoderState` with any number of rows.
        state_indices: int32 [N], the row of `initial_states` that each sequence starts from.
    """

    def __init__(self, model: LanguageModel, eos_id: int) -> None:
        self.model = model
        self._eos_id = eos_id
        self.state_spec = DecoderState(INT32_VECTOR_SPEC, tf.TensorSpec([None, model.state_size]))
        self.decode_step = tf.function(model.decode_step, [*self.state_spec], autograph=False)

        def compute_log_probs(*inputs: Any) -> tf.Tensor:
            return self._run_forward(*inputs, return_log_probs=True, return_states=False).target_log_probs

        def compute_states(*inputs: Any) -> DecoderState | None:
            return self._run_forward(*inputs, return_log_probs=False, return_states=True).final_states

        signature = [INT32_VECTOR_SPEC, INT32_VECTOR_SPEC, self.state_spec, INT32_VECTOR_SPEC]
        self.score_sequences = tf.function(compute_log_probs, signature, autograph=False)
        self.prefill_sequences = tf.function(compute_states, signature, autograph=False)

    def create_line_start_state(self) -> DecoderState:
        """Returns the one-row state at the start of a line: `<eos>` and a zero RNN state."""
        return DecoderState(tf.constant([self._eos_id]), self.model.initial_state(1))

    def prefill_lines(self, ids: tf.Tensor, lengths: tf.Tensor) -> DecoderState:
        """As `prefill_sequences`, for sequences that each start a line."""
        return self.prefill_sequences(ids, lengths, self.create_line_start_state(), tf.zeros_like(lengths))

    def _run_forward(
        self,
        ids: tf.Tensor,
        lengths: tf.Tensor,
        initial_states: DecoderState,
        state_indices: tf.Tensor,
        *,
        return_log_probs: bool,
        return_states: bool,
    ) -> ForwardOutputs:
        """Runs the forward pass. The class docstring gives the shapes of the arguments.

        Sequences are batched longest first and are dropped from their batch when they end, so no padding is computed.
        """
        nonempty_count = tf.math.count_nonzero(lengths, dtype=tf.int32)
        order = tf.math.top_k(lengths, nonempty_count).indices
        sorted_offsets = tf.gather(tf.cumsum(lengths, exclusive=True), order)
        sorted_lengths = tf.gather(lengths, order)
        sorted_state_indices = tf.gather(state_indices, order)
        # The inputs are the targets shifted by one, with each sequence's first input taken from its initial state.
        inputs = tf.tensor_scatter_nd_update(
            tf.roll(ids, 1, 0), sorted_offsets[:, None], tf.gather(initial_states.last_ids, sorted_state_indices)
        )

        def gather_batch_state(batch_start: tf.Tensor) -> tf.Tensor:
            return tf.gather(
                initial_states.rnn_states, sorted_state_indices[batch_start : batch_start + _ROWS_PER_BATCH]
            )

        def run_chunk(
            batch_start: tf.Tensor, start_step: tf.Tensor, state: tf.Tensor, arrays: dict[str, tf.TensorArray]
        ) -> tuple[Any, ...]:
            """Runs the batch's unfinished sequences from `start_step` until one ends or the chunk is full."""
            batch_lengths = sorted_lengths[batch_start : batch_start + _ROWS_PER_BATCH]
            row_count = tf.math.count_nonzero(batch_lengths > start_step, dtype=tf.int32)
            end_step = tf.minimum(batch_lengths[row_count - 1], start_step + _TOKENS_PER_CHUNK // row_count)
            positions = tf.range(start_step, end_step)[:, None] + sorted_offsets[batch_start : batch_start + row_count]
            features, state = self.model.compute_features(tf.gather(inputs, positions), state[:row_count])
            chunk_outputs = {}
            if return_log_probs:
                chunk_outputs["positions"] = tf.reshape(positions, [-1])
                chunk_outputs["log_probs"] = self.model.compute_target_log_probs(
                    flatten_to_rows(features), tf.gather(ids, chunk_outputs["positions"])
                )
            if return_states:
                active_count = tf.math.count_nonzero(batch_lengths > end_step, dtype=tf.int32)
                chunk_outputs["finished_indices"] = order[batch_start + active_count : batch_start + row_count]
                chunk_outputs["states"] = state[active_count:]
            arrays = {name: array.write(array.size(), chunk_outputs[name]) for name, array in arrays.items()}
            return tf.cond(
                end_step < batch_lengths[0],
                lambda: (batch_start, end_step, state, arrays),
                lambda: (batch_start + _ROWS_PER_BATCH, 0, gather_batch_state(batch_start + _ROWS_PER_BATCH), arrays),
            )

        arrays = {}
        if return_log_probs:
            arrays["positions"] = create_dynamic_array(tf.int32)
            arrays["log_probs"] = create_dynamic_array(tf.float32)
        if return_states:
            arrays["finished_indices"] = create_dynamic_array(tf.int32)
            arrays["states"] = create_dynamic_array(tf.float32, self.model.state_size)
        loop_variables = (0, 0, gather_batch_state(0), arrays)
        *_, arrays = tf.while_loop(
            lambda batch_start, *_: batch_start < nonempty_count, run_chunk, loop_variables, parallel_iterations=2
        )
        outputs = {name: array.concat() for name, array in arrays.items()}

        target_log_probs = None
        if return_log_probs:
            target_log_probs = tf.scatter_nd(outputs["positions"][:, None], outputs["log_probs"], tf.shape(ids))
        final_states = None
        if return_states:
            # An empty sequence keeps its initial state.
            start_states = initial_states.gather_rows(state_indices)
            last_ids = tf.tensor_scatter_nd_update(
                start_states.last_ids, order[:, None], tf.gather(ids, sorted_offsets + sorted_lengths - 1)
            )
            rnn_states = tf.tensor_scatter_nd_update(
                start_states.rnn_states, outputs["finished_indices"][:, None], outputs["states"]
            )
            final_states = DecoderState(last_ids, rnn_states)
        return ForwardOutputs(target_log_probs, final_states)
