"""The SavedModel's scoring graph."""

import tensorflow as tf

from tf_ptb.export.saved_model import array_ops, string_ops
from tf_ptb.export.saved_model.batch_runner import INT32_VECTOR_SPEC, BatchRunner, DecoderState
from tf_ptb.export.saved_model.tokenization import GraphTokenizer
from tf_ptb.export.saved_model.unicode import STRINGS_SPEC
from tf_ptb.inference.context import ContextJoiner
from tf_ptb.inference.metrics import compute_line_metrics
from tf_ptb.text.tokenizers.base import EOS


class GraphScorer:
    """Scores string tensors of N lines, and returns the numeric fields of `Score`, each [N]."""

    def __init__(self, runner: BatchRunner, tokenizer: GraphTokenizer) -> None:
        self._runner = runner
        self._tokenizer = tokenizer
        self._joiner = ContextJoiner(tokenizer.tokenizer.name, tokenizer.vocabulary)
        eos_spec = tf.TensorSpec([], tf.bool)
        # Each is traced once, for all its callers.
        self._join = tf.function(self._join_texts, [STRINGS_SPEC, STRINGS_SPEC, eos_spec], autograph=False)
        signature = [STRINGS_SPEC, runner.state_spec, STRINGS_SPEC, INT32_VECTOR_SPEC, eos_spec]
        self._score = tf.function(self._score_from_states, signature, autograph=False)

    def score_lines(self, texts: tf.Tensor) -> dict[str, tf.Tensor]:
        states = self._runner.create_line_start_state()
        return self._score(texts, states, tf.constant([""]), tf.zeros_like(texts, tf.int32), True)

    def score_after_contexts(self, texts: tf.Tensor, contexts: tf.Tensor, eos: tf.Tensor) -> dict[str, tf.Tensor]:
        """`contexts` is string [N]. Each distinct context is prefilled once."""
        unique_contexts, context_indices = tf.unique(contexts)
        no_suffixes = tf.zeros_like(unique_contexts)
        prepared_contexts, joined_contexts = self._join(unique_contexts, no_suffixes, False)
        tokens = self._tokenizer.tokenize(joined_contexts)
        ids, _ = self._tokenizer.tokens_to_ids(tokens.values)
        states = self._runner.prefill_lines(ids, tf.cast(tokens.row_lengths(), tf.int32))
        suffixes = self._joiner.get_next_suffix(string_ops, no_suffixes, prepared_contexts)
        return self._score(texts, states, suffixes, context_indices, eos)

    def _join_texts(self, texts: tf.Tensor, suffixes: tf.Tensor, eos: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        prepared_texts = self._joiner.prepare_text(string_ops, texts, eos)
        return prepared_texts, self._joiner.join_with_context(string_ops, suffixes, prepared_texts)

    def _score_from_states(
        self, texts: tf.Tensor, states: DecoderState, suffixes: tf.Tensor, state_indices: tf.Tensor, eos: tf.Tensor
    ) -> dict[str, tf.Tensor]:
        """`state_indices`, [N], selects the row of `states` and `suffixes` that each text follows."""
        _, joined_texts = self._join(texts, tf.gather(suffixes, state_indices), eos)
        tokens = self._tokenizer.tokenize(joined_texts)
        token_counts = tf.cast(tokens.row_lengths(), tf.int32)
        ids, spelling_log_probs = self._tokenizer.tokens_to_ids(tokens.values)
        token_byte_counts = tf.where(tokens.values == EOS, 1, tf.strings.length(tokens.values) + 1)
        return compute_line_metrics(
            array_ops,
            self._runner.score_sequences(ids, token_counts, states, state_indices) + spelling_log_probs,
            spelling_log_probs,
            ids == self._tokenizer.vocabulary.unk_id,
            tokens.value_rowids(),
            token_counts,
            tf.minimum(tf.strings.length(joined_texts), tf.reduce_sum(tokens.with_values(token_byte_counts), axis=1)),
            tf.size(texts),
        )
