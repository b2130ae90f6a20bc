"""The Keras layer of the CIFG cell: an LSTM whose input gate is 1 minus its forget gate.

Since 1 - σ(x) = σ(-x), it equals a built-in LSTM whose input-gate weights are the forget gate's, negated. cuDNN and
the exported models run it in that form.
"""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_ptb.model.kernels.cells import Cifg


def add_input_gate(weights: tf.Tensor) -> tf.Tensor:
    """Converts CIFG `weights` [..., 3 * H], ordered f, g, o, to LSTM weights [..., 4 * H], ordered i, f, g, o."""
    weights = tf.convert_to_tensor(weights)
    return tf.concat([-weights[..., : weights.shape[-1] // Cifg.gates], weights], axis=-1)


def remove_input_gate(weights: np.ndarray) -> np.ndarray:
    """Inverts `add_input_gate`. Raises ValueError if the gates of `weights` [..., 4 * H] are not coupled."""
    input_gate, forget_gate, *other_gates = np.split(weights, Cifg.gates + 1, axis=-1)
    if not np.array_equal(input_gate, -forget_gate):
        raise ValueError("the input gate's weights are not the negated forget gate's, as cell=cifg requires")
    return np.concatenate([forget_gate, *other_gates], axis=-1)


class _CifgCell(keras.layers.LSTMCell):
    """Stores the weights of three gates, and presents them to Keras's LSTM code as four."""

    def build(self, input_shape: Sequence[int | None]) -> None:
        column_count = Cifg.gates * self.units
        self.add_weight((input_shape[-1], column_count), self.kernel_initializer, name="kernel")
        self.add_weight((self.units, column_count), self.recurrent_initializer, name="recurrent_kernel")
        self.add_weight((column_count,), self.bias_initializer, name="bias")

    kernel = property(lambda self: add_input_gate(self.weights[0]))
    recurrent_kernel = property(lambda self: add_input_gate(self.weights[1]))
    bias = property(lambda self: add_input_gate(self.weights[2]))


class CifgLayer(keras.layers.LSTM):
    """keras.layers.LSTM with coupled input and forget gates. Its weights have 3 * `units` columns."""

    cell: keras.layers.LSTMCell

    def __init__(self, units: int, **kwargs: Any) -> None:
        super().__init__(units, **kwargs)
        cell_config = self.cell.get_config()
        del self.cell  # Keras would otherwise keep tracking the replaced cell.
        self.cell = _CifgCell.from_config(cell_config)
