"""Gradient utilities that minimize memory traffic: bfloat16 gradients stay bfloat16, and sparse ones stay sparse."""

import tensorflow as tf

from tf_ptb.model.kernels.xla import cast_to_float32, jit_compile

type Gradient = tf.Tensor | tf.IndexedSlices


def deduplicate_sparse_gradient(gradient: tf.IndexedSlices) -> tf.IndexedSlices:
    """Sums the rows that have the same index, so that the norm equals that of the dense gradient.

    The result is zero-padded to the input's shapes (values [N, E], indices [N]), which keeps them static.
    """
    unique_indices, segment_ids = tf.unique(gradient.indices)
    row_count = tf.size(gradient.indices)
    summed_values = tf.math.unsorted_segment_sum(gradient.values, segment_ids, row_count)
    padded_indices = tf.pad(unique_indices, [[0, row_count - tf.size(unique_indices)]])
    return tf.IndexedSlices(summed_values, padded_indices, gradient.dense_shape)


def strip_float32_cast(gradient: tf.Tensor) -> tf.Tensor:
    """Returns the bfloat16 tensor that `gradient` was cast from, or `gradient` if it is not the output of a cast.

    The bfloat16 tensor holds the same values in half the memory.
    """
    if tf.is_symbolic_tensor(gradient) and gradient.op.type == "Cast":
        return gradient.op.inputs[0]
    return gradient


def compute_global_norm(gradients: list[Gradient]) -> tf.Tensor:
    """Returns the L2 norm over all `gradients`. Sparse gradients must already be deduplicated."""
    tensors = [gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient for gradient in gradients]
    return _compute_l2_norm(tensors)


# Compiled separately from the update: together they would materialize a shared float32 copy of each gradient,
# which costs more than either computation.
@jit_compile
def _compute_l2_norm(tensors: list[tf.Tensor]) -> tf.Tensor:
    return tf.sqrt(tf.add_n([tf.reduce_sum(tf.square(cast_to_float32(tensor))) for tensor in tensors]))
