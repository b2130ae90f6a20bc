"""The adaptive softmax of Grave et al. (2017). With one cluster, it is the full softmax.

The head is a softmax over the most frequent tokens plus one class per tail. Each tail is a softmax over a range of
rarer tokens. P(token) = P(tail) P(token | tail), so the probabilities are exact and sum to 1.
"""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

# oneDNN generates code for each new shape, so a tail's row count is padded to a multiple of this value.
_ROW_MULTIPLE = 16

# Takes features [N, H] and class indices, int32 [N]. Returns the log-probabilities of those classes, float32 [N].
type LogProbFunction = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


class Cluster(NamedTuple):
    id_range: range
    compute_log_probs: LogProbFunction  # In the head, the tails' classes follow the tokens' classes.


def compute_log_probs(features: tf.Tensor, clusters: list[Cluster], targets: tf.Tensor) -> tf.Tensor:
    """Returns the log-probabilities, float32 [N], of `targets`, int32 [N], given `features` [N, H].

    Each row is evaluated only by the head and by the tail that contains its target.
    """
    head, *tails = clusters
    head_targets = targets
    for tail_class, tail in enumerate(tails, start=len(head.id_range)):
        head_targets = tf.where(targets >= tail.id_range.start, tail_class, head_targets)
    log_probs = head.compute_log_probs(features, head_targets)
    for tail_class, tail in enumerate(tails, start=len(head.id_range)):
        row_indices = tf.where(head_targets == tail_class)
        row_count = tf.size(row_indices)
        padding = [[0, _ROW_MULTIPLE - row_count % _ROW_MULTIPLE]]
        tail_features = tf.gather(features, tf.pad(row_indices[:, 0], padding))
        tail_targets = tf.pad(tf.gather_nd(targets, row_indices) - tail.id_range.start, padding)
        tail_log_probs = tail.compute_log_probs(tail_features, tail_targets)
        log_probs = tf.tensor_scatter_nd_add(log_probs, row_indices, tail_log_probs[:row_count])
    return log_probs
