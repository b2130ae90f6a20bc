"""Runs Keras recurrent layers with faster kernels, individually or as a stack over any float features."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_ptb.model.cifg_layer import CifgLayer
from tf_ptb.model.kernels import recurrence
from tf_ptb.model.kernels.cells import CELLS, Cell, Tensors

KERAS_LAYERS = {"lstm": keras.layers.LSTM, "cifg": CifgLayer, "gru": keras.layers.GRU, "rnn": keras.layers.SimpleRNN}

# One tuple of [B, H] tensors per layer: (h, c) for the LSTM and CIFG, (h,) for the other cells.
type State = list[Tensors]


def create_recurrent_layer(cell: str, units: int, name: str | None = None, stateful: bool = False) -> keras.layers.RNN:
    """Creates the Keras layer for `cell`. It stores its final state if `stateful`, and returns it otherwise."""
    return KERAS_LAYERS[cell](
        units,
        return_sequences=True,
        return_state=not stateful,
        stateful=stateful,
        # The default orthogonal initializer takes seconds when `units` is large.
        recurrent_initializer="glorot_uniform",
        name=name,
        dtype="float32",
    )


def run_recurrent_layer(
    cell: Cell,
    layer: keras.layers.RNN,
    inputs: tf.Tensor,
    state: Tensors,
    training: bool = False,
    kernel_mask: tf.Tensor | None = None,
    max_length: int = 0,
) -> tuple[tf.Tensor, Tensors]:
    """Runs `layer` on `inputs` [T, B, F], starting from `state`. Returns the outputs [T, B, H] and the final state.

    Args:
        kernel_mask: A DropConnect mask [H, gates * H] that multiplies the recurrent kernel.
        max_length: See `recurrence.unroll_reference`.
    """
    if keras.backend.is_keras_tensor(inputs):
        # A symbolic call only records the layer graph, which does not include the state.
        return tf.nest.flatten(layer(inputs))[0], state
    # On a GPU the Keras layer is fastest, through cuDNN. It reads its weights directly, so it cannot apply a mask.
    if training and kernel_mask is None and tf.config.get_visible_devices("GPU"):
        outputs, *final_state = layer(_swap_batch_and_time(inputs), initial_state=list(state))
        return tf.cast(_swap_batch_and_time(outputs), inputs.dtype), tuple(final_state)

    kernel, recurrent_kernel, bias = map(tf.convert_to_tensor, layer.weights)
    recurrent_kernel = tf.cast(recurrent_kernel, inputs.dtype)
    if kernel_mask is not None:
        recurrent_kernel *= kernel_mask
    weights = recurrence.Weights(tf.cast(kernel, inputs.dtype), recurrent_kernel, bias)
    if training and inputs.shape.is_fully_defined():
        return recurrence.unroll_with_custom_gradient(cell, weights, inputs, state)
    return recurrence.unroll_reference(cell, weights, inputs, state, max_length)


@keras.saving.register_keras_serializable(package="tf_ptb")
class RecurrentStack(keras.layers.Layer):
    """A stack of `num_layers` LSTM, CIFG, GRU or Elman ("rnn") layers.

    The Keras layers in `layers` store the weights. The dtype is float32, regardless of Keras's dtype policy.
    """

    def __init__(self, hidden_size: int, num_layers: int = 1, cell: str = "lstm", **kwargs: Any) -> None:
        super().__init__(**kwargs | {"dtype": "float32"})
        if cell not in CELLS:
            raise ValueError(f"cell must be one of {', '.join(CELLS)}, not {cell!r}.")
        self.hidden_size = hidden_size
        self.num_layers = num_layers
        self.cell = cell
        self.layers = [create_recurrent_layer(cell, hidden_size) for _ in range(num_layers)]

    def build(self, inputs_shape: Sequence[int | None]) -> None:
        for index, layer in enumerate(self.layers):
            input_size = inputs_shape[-1] if index == 0 else self.hidden_size
            layer.build((None, None, input_size))

    def initial_state(self, batch_size: int | tf.Tensor) -> State:
        """Returns the zero state of every layer."""
        zeros = tf.zeros([batch_size, self.hidden_size])
        return [(zeros,) * CELLS[self.cell].state_parts for _ in self.layers]

    def call(self, inputs: tf.Tensor, state: State | None = None, training: bool = False) -> tuple[tf.Tensor, State]:
        """Returns the top layer's outputs [B, T, H] for `inputs` [B, T, F], and each layer's final state."""
        outputs = _swap_batch_and_time(inputs)
        final_state = []
        for layer, layer_state in zip(self.layers, self._resolve_initial_state(inputs, state), strict=True):
            outputs, layer_state = run_recurrent_layer(CELLS[self.cell], layer, outputs, layer_state, training)
            final_state.append(layer_state)
        return _swap_batch_and_time(outputs), final_state

    def step(self, inputs: tf.Tensor, state: State | None = None) -> tuple[tf.Tensor, State]:
        """Runs one time step on `inputs` [B, F]. Returns the top layer's output [B, H] and each layer's next state."""
        outputs, state = self(tf.cast(inputs, tf.float32)[:, None], state)
        return outputs[:, 0], state

    def get_config(self) -> dict[str, Any]:
        arguments = {"hidden_size": self.hidden_size, "num_layers": self.num_layers, "cell": self.cell}
        return super().get_config() | arguments

    def _resolve_initial_state(self, inputs: tf.Tensor, state: State | None) -> State:
        """Validates `state` and casts it to float32. If it is None, returns zeros for the batch size of `inputs`."""
        if state is None:
            return self.initial_state(inputs.shape[0] or tf.shape(inputs)[0])
        state_parts = CELLS[self.cell].state_parts
        tuple_lengths = [len(layer_state) for layer_state in state]
        if tuple_lengths != [state_parts] * self.num_layers:
            raise ValueError(
                f"state must be a list of {self.num_layers} tuples of {state_parts} [batch, hidden] tensors, "
                f"but its elements have lengths {tuple_lengths}."
            )
        return [tuple(tf.cast(tensor, tf.float32) for tensor in layer_state) for layer_state in state]


def _swap_batch_and_time(sequence: tf.Tensor) -> tf.Tensor:
    return tf.transpose(sequence, [1, 0, 2])
