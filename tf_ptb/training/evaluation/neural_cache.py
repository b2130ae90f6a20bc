"""The neural cache (Grave, Joulin and Usunier, 2017): tokens that followed similar hidden states get more probability.

It uses the model's features and updates no weights.
"""

import numpy as np
import tensorflow as tf

# These hyperparameters were tuned on PTB's validation split, with dynamic evaluation enabled.
_CACHE_SIZE = 2000  # In tokens.
_INVERSE_TEMPERATURE = 12.0  # Scales cosine similarities, so one value works for any hidden size.
_INTERPOLATION_WEIGHT = 0.08


class NeuralCache:
    """Interpolates the model's distribution with attention over the most recent tokens of one text."""

    def __init__(self, hidden_size: int) -> None:
        self._keys = tf.zeros([0, hidden_size])
        self._token_ids = tf.zeros([0], tf.int32)
        features_spec = tf.TensorSpec([None, hidden_size])
        signature = [features_spec, features_spec, tf.TensorSpec([None], tf.int32), tf.TensorSpec([None])]
        self._interpolate_log_probs = tf.function(_interpolate_log_probs, signature, autograph=False)

    def rescore_tokens(self, features: tf.Tensor, targets: np.ndarray, log_probs: tf.Tensor) -> tf.Tensor:
        """Adds the next N tokens of the text to the cache and returns their interpolated log-probabilities, [N].

        `features` is [N, H]. `targets` and their `log_probs` under the model are [N].
        """
        queries = tf.math.l2_normalize(features, axis=1)
        keys = tf.concat([self._keys, queries], 0)
        token_ids = tf.concat([self._token_ids, targets], 0)
        self._keys = keys[-_CACHE_SIZE:]
        self._token_ids = token_ids[-_CACHE_SIZE:]
        return self._interpolate_log_probs(queries, keys, token_ids, log_probs)


def _interpolate_log_probs(
    queries: tf.Tensor, keys: tf.Tensor, token_ids: tf.Tensor, log_probs: tf.Tensor
) -> tf.Tensor:
    """Interpolates `log_probs`, [N], with the cache's probabilities of the same targets.

    `queries` is [N, H], `keys` [K, H] and `token_ids` [K]. The last N of the K entries are the targets to score.
    """
    key_indices = tf.range(tf.size(token_ids))
    query_indices = key_indices[-tf.size(log_probs) :]
    distances = query_indices[:, None] - key_indices
    # Subtracting 1, the maximum cosine similarity, prevents overflow and cancels in the normalization.
    attention_weights = tf.exp(_INVERSE_TEMPERATURE * (tf.matmul(queries, keys, transpose_b=True) - 1))
    attention_weights = tf.where((distances > 0) & (distances <= _CACHE_SIZE), attention_weights, 0.0)
    matches_target = tf.gather(token_ids, query_indices)[:, None] == token_ids
    target_weight = tf.reduce_sum(tf.where(matches_target, attention_weights, 0.0), axis=1)
    total_weight = tf.reduce_sum(attention_weights, axis=1)
    model_term = np.log(1 - _INTERPOLATION_WEIGHT) + log_probs
    cache_term = tf.math.log(_INTERPOLATION_WEIGHT * target_weight / total_weight)
    mixture_terms = tf.stack([model_term, cache_term])
    # The cache is empty for the first token of the text.
    return tf.where(total_weight > 0, tf.reduce_logsumexp(mixture_terms, axis=0), log_probs)
