"""Utilities for code that combines XLA-compiled functions with oneDNN matmuls, which run outside XLA."""

import tensorflow as tf

jit_compile = tf.function(jit_compile=True, autograph=False)


def cast_to_float32(tensor: tf.Tensor) -> tf.Tensor:
    return tf.cast(tensor, tf.float32)


def flatten_to_rows(sequence: tf.Tensor) -> tf.Tensor:
    """Reshapes `sequence` [..., F] to [N, F]."""
    return tf.reshape(sequence, [-1, sequence.shape[-1]])


def flatten_and_transpose(sequence: tf.Tensor) -> tf.Tensor:
    """Reshapes `sequence` [..., F] to [N, F] and returns its transpose [F, N].

    The transpose is compiled so that TensorFlow cannot fold it into the next matmul, which would be 15% slower. It is
    not compiled for a dynamic shape, because each new N would trigger a recompilation.
    """
    matrix = flatten_to_rows(sequence)
    if sequence.shape.is_fully_defined():
        return _transpose_with_xla(matrix)
    return tf.transpose(matrix)


@jit_compile
def _transpose_with_xla(matrix: tf.Tensor) -> tf.Tensor:
    return tf.transpose(matrix)
