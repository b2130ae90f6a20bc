"""A softmax fused with its matmul. It avoids TensorFlow's cross-entropy op, which is ten times slower than softmax."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tf_ptb.model.kernels.xla import cast_to_float32, flatten_and_transpose

_MIN_PROBABILITY = float(np.finfo(np.float32).tiny)

# Takes features [N, H]. Returns logits [N, V].
type LogitsFunction = Callable[[tf.Tensor], tf.Tensor]


def compute_log_probs(compute_logits: LogitsFunction, features: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Returns the exact log-probabilities [N] of `targets`, int32 [N], given `features`, float32 [N, H].

    If a probability underflows, which is rare, it falls back to log_softmax. The fallback recomputes the logits
    [N, V], so that the softmax can overwrite their buffer.
    """
    target_indices = _get_target_indices(targets)
    target_probabilities = tf.gather_nd(tf.nn.softmax(compute_logits(features)), target_indices)
    return tf.cond(
        tf.reduce_all(target_probabilities > _MIN_PROBABILITY),
        lambda: tf.math.log(target_probabilities),
        lambda: tf.gather_nd(tf.nn.log_softmax(compute_logits(features)), target_indices),
    )


def compute_log_probs_with_custom_gradient(
    kernel: tf.Tensor, bias: tf.Tensor, features: tf.Tensor, targets: tf.Tensor
) -> tf.Tensor:
    """Returns the log-probabilities [N] of `targets`, int32 [N], given `features` [N, H], for training.

    `kernel` [H, V] and `bias` [V] may be bfloat16. If a probability underflows, its logarithm is clamped to about -87,
    and its gradient is still exact.
    """
    dtype = features.dtype
    target_indices = _get_target_indices(targets)

    @tf.custom_gradient
    def run_forward_pass(*arguments: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tuple[tf.Tensor, ...]]]:
        features, kernel, bias = map(tf.stop_gradient, arguments)
        probabilities = tf.nn.softmax(tf.nn.bias_add(features @ kernel, bias))
        target_probabilities = cast_to_float32(tf.gather_nd(probabilities, target_indices))

        def compute_gradients(d_log_probs: tf.Tensor) -> tuple[tf.Tensor, ...]:
            d_logits = _update_in_place(probabilities, target_indices, tf.cast(target_probabilities - 1, dtype))
            # Scale the [N, H] operands instead of d_logits, so that no [N, V] tensor is copied.
            row_scales = tf.cast(-d_log_probs, dtype)[:, None]
            d_features = row_scales * tf.matmul(d_logits, kernel, transpose_b=True)
            # The recurrent layers' backward pass needs only d_features, so it can run concurrently with this matmul.
            with tf.control_dependencies([d_features]):
                # The bias is the weight of a constant feature of 1, so one matmul gives both gradients.
                scaled_features = tf.concat([row_scales * features, row_scales], axis=1)
                d_weights = flatten_and_transpose(scaled_features) @ d_logits
            return d_features, d_weights[:-1], d_weights[-1]

        return tf.math.log(tf.maximum(target_probabilities, _MIN_PROBABILITY)), compute_gradients

    return run_forward_pass(features, kernel, bias)


def _update_in_place(matrix: tf.Tensor, indices: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """Writes `values` [N] at `indices` [N, 2] into the buffer of `matrix` [N, V], which no other op may read later.

    tf.tensor_scatter_nd_update would copy `matrix`, which takes up to 8% of a training step. N × V must be below 2³¹.
    """
    column_count = matrix.shape[1]
    flat_indices = indices[:, 0] * column_count + indices[:, 1]
    flat_matrix = tf.raw_ops.InplaceUpdate(x=tf.reshape(matrix, [-1]), i=flat_indices, v=values)
    return tf.reshape(flat_matrix, [-1, column_count])


def _get_target_indices(targets: tf.Tensor) -> tf.Tensor:
    """Returns the (row, column) indices [N, 2] of `targets` [N] in an [N, V] matrix."""
    return tf.stack([tf.range(tf.size(targets)), targets], axis=1)
