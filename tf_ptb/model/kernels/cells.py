"""Recurrent cells: one time step each, in Keras's weight layout.

A cell computes in float32 from two precomputed matmuls, both [B, gates * H]: `xu` is the input times the kernel, x·U,
and `hw` is the hidden state times the recurrent kernel, h·W. Its state is a tuple of [B, H] tensors, with the output h
first. A cell that uses only the sum `xu + hw` has a bias [gates * H]; any other has one bias per matmul,
[2, gates * H]. Gradients come from autodiff.
"""

from typing import Protocol

import tensorflow as tf

type Tensors = tuple[tf.Tensor, ...]

# The factors on the pre-activations of i, f, g and o before the tanh. The sigmoid gates need tanh(x / 2).
_LSTM_TANH_SCALES = (0.5, 0.5, 1.0, 0.5)
_CIFG_TANH_SCALES = _LSTM_TANH_SCALES[1:]


class Cell(Protocol):
    gates: int  # The number of H-column blocks in each kernel.
    state_parts: int  # The number of tensors in the state.

    def step(self, xu: tf.Tensor, hw: tf.Tensor, bias: tf.Tensor, state: Tensors) -> Tensors:
        """Returns the next state."""


def _tanh_to_sigmoid(half_tanh: tf.Tensor) -> tf.Tensor:
    """Returns σ(x), given tanh(x / 2). One tanh over all gates compiles to much faster code than one σ per gate."""
    return 0.5 * half_tanh + 0.5


def _split_tanh_gates(pre_activations: tf.Tensor, scales: tuple[float, ...]) -> list[tf.Tensor]:
    """Returns the tanh, [B, H], of each gate of `pre_activations` [B, gates * H] times its factor in `scales`."""
    hidden_size = pre_activations.shape[1] // len(scales)
    column_scales = tf.constant([scale for scale in scales for _ in range(hidden_size)])
    return tf.split(tf.tanh(pre_activations * column_scales), len(scales), axis=-1)


class Lstm:
    """The LSTM cell.

    i, f, o = σ(·) and g = tanh(·) of x·U + h·W + b;  c' = f c + i g;  h' = o tanh(c').
    """

    gates = 4
    state_parts = 2

    def step(self, xu: tf.Tensor, hw: tf.Tensor, bias: tf.Tensor, state: Tensors) -> Tensors:
        _, c = state
        i, f, g, o = _split_tanh_gates(xu + hw + bias, _LSTM_TANH_SCALES)
        c = _tanh_to_sigmoid(f) * c + _tanh_to_sigmoid(i) * g
        return _tanh_to_sigmoid(o) * tf.tanh(c), c


class Cifg:
    """The LSTM cell with coupled input and forget gates (Greff et al., 2017), which has a quarter fewer weights.

    f, o = σ(·) and g = tanh(·) of x·U + h·W + b;  c' = f c + (1 - f) g;  h' = o tanh(c').
    """

    gates = 3
    state_parts = 2

    def step(self, xu: tf.Tensor, hw: tf.Tensor, bias: tf.Tensor, state: Tensors) -> Tensors:
        _, c = state
        f, g, o = _split_tanh_gates(xu + hw + bias, _CIFG_TANH_SCALES)
        c = g + _tanh_to_sigmoid(f) * (c - g)
        return _tanh_to_sigmoid(o) * tf.tanh(c), c


class Gru:
    """The GRU cell, with the reset gate applied after the recurrent matmul.

    z, r = σ(x·U + b + h·W + b');  n = tanh(x·U + b + r (h·W + b'));  h' = z h + (1 - z) n.
    """

    gates = 3
    state_parts = 1

    def step(self, xu: tf.Tensor, hw: tf.Tensor, bias: tf.Tensor, state: Tensors) -> Tensors:
        (h,) = state
        hidden_size = h.shape[1]
        split_sizes = [2 * hidden_size, hidden_size]
        xu_gates, xu_candidate = tf.split(xu + bias[0], split_sizes, axis=-1)
        hw_gates, hw_candidate = tf.split(hw + bias[1], split_sizes, axis=-1)
        z, r = tf.split(tf.tanh(0.5 * (xu_gates + hw_gates)), 2, axis=-1)
        n = tf.tanh(xu_candidate + _tanh_to_sigmoid(r) * hw_candidate)
        return (n + _tanh_to_sigmoid(z) * (h - n),)


class Elman:
    """The Elman cell, Keras's SimpleRNN: h' = tanh(x·U + h·W + b)."""

    gates = 1
    state_parts = 1

    def step(self, xu: tf.Tensor, hw: tf.Tensor, bias: tf.Tensor, state: Tensors) -> Tensors:
        return (tf.tanh(xu + hw + bias),)


CELLS: dict[str, Cell] = {"lstm": Lstm(), "cifg": Cifg(), "gru": Gru(), "rnn": Elman()}
