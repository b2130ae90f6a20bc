"""Unrolls one recurrent layer over a window of time steps, with autodiff or with a custom gradient.

Both variants compute `xu` (x·U) for the whole window in one matmul, which leaves only `hw` (h·W) in the time loop.
The prefix `d_` denotes the gradient of the loss with respect to a tensor.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tf_ptb.model.kernels.cells import Cell, Tensors
from tf_ptb.model.kernels.xla import cast_to_float32, flatten_and_transpose, flatten_to_rows, jit_compile

# Up to this many weights in W, repacking it for a bfloat16 matmul at each forward step costs more than it saves.
_MAX_FLOAT32_KERNEL_SIZE = 300_000
# Each half of a split batch repacks W separately, so splitting is faster only up to this many weights in W per row.
_MAX_SPLIT_WEIGHTS_PER_ROW = 60_000


class Weights(NamedTuple):
    kernel: tf.Tensor  # U: [F, gates * H]
    recurrent_kernel: tf.Tensor  # W: [H, gates * H]
    bias: tf.Tensor  # [gates * H], or [2, 3 * H] for the GRU


class _CellInputs(NamedTuple):
    """The cell's inputs at each step, saved for the backward pass. Activations are cheaper to recompute than store."""

    xu: tf.Tensor  # [T, B, gates * H]
    hw: tf.Tensor  # [T, B, gates * H]
    states: Tensors  # Each [T, B, H].


def unroll_reference(
    cell: Cell, weights: Weights, inputs: tf.Tensor, state: Tensors, max_length: int = 0
) -> tuple[tf.Tensor, Tensors]:
    """Runs `cell` on `inputs`, float32 [T, B, F]. Returns the outputs [T, B, H] and the final state.

    It uses standard ops and accepts dynamic shapes. If `max_length` is positive, the time loop is compiled with XLA,
    once for this B and any T <= `max_length`.
    """
    if inputs.shape[0] == 1:  # Generation runs one time step per call and needs no loop.
        state = cell.step(inputs[0] @ weights.kernel, state[0] @ weights.recurrent_kernel, weights.bias, state)
        return state[0][None], state
    xu = _project_inputs(inputs, weights.kernel)
    length = tf.shape(inputs)[0]
    if not max_length:
        return _run_time_loop(cell, weights, xu, state, length)
    padded_xu = tf.pad(xu, [[0, max_length - length], [0, 0], [0, 0]])
    padded_xu = tf.ensure_shape(padded_xu, [max_length, *xu.shape[1:]])
    outputs, state = _run_compiled_time_loop(cell, weights, padded_xu, state, length)
    return outputs[:length], state


def _run_time_loop(
    cell: Cell, weights: Weights, xu: tf.Tensor, state: Tensors, length: tf.Tensor
) -> tuple[tf.Tensor, Tensors]:
    """Runs the first `length` steps of `xu` [T, B, gates * H]. Returns the outputs [T, B, H] and the final state."""

    def run_forward_step(t: tf.Tensor, state: Tensors) -> tuple[Tensors, tf.Tensor]:
        state = cell.step(tf.gather(xu, t), state[0] @ weights.recurrent_kernel, weights.bias, state)
        return state, state[0]

    state, outputs = _scan_steps(run_forward_step, tf.shape(xu)[0], state, output_template=state[0], step_count=length)
    return outputs, state


# All models use this one tf.function, because XLA never frees compiled executables.
_run_compiled_time_loop = jit_compile(_run_time_loop)


def unroll_with_custom_gradient(
    cell: Cell, weights: Weights, inputs: tf.Tensor, state: Tensors
) -> tuple[tf.Tensor, Tensors]:
    """Computes the same result as `unroll_reference` for training, compiled for the static shape of `inputs` [T, B, F].

    The kernels and outputs have the dtype of `inputs`. One time step is too small to parallelize across cores, so the
    batch is split into two halves that run concurrently.
    """
    batch_size = inputs.shape[1]
    if batch_size == 1 or weights.recurrent_kernel.shape.num_elements() > _MAX_SPLIT_WEIGHTS_PER_ROW * batch_size:
        return _unroll_shard(cell, weights, inputs, state)
    shard_sizes = [batch_size // 2, batch_size - batch_size // 2]
    input_shards = tf.split(inputs, shard_sizes, axis=1)
    split_state = [tf.split(tensor, shard_sizes) for tensor in state]
    output_shards = []
    final_state_shards = []
    for shard_index, shard_inputs in enumerate(input_shards):
        shard_state = tuple(shards[shard_index] for shards in split_state)
        shard_outputs, shard_state = _unroll_shard(cell, weights, shard_inputs, shard_state)
        output_shards.append(shard_outputs)
        final_state_shards.append(shard_state)
    outputs = tf.concat(output_shards, axis=1)
    final_state = tuple(tf.concat(shards, axis=0) for shards in zip(*final_state_shards, strict=True))
    return outputs, final_state


def _unroll_shard(cell: Cell, weights: Weights, inputs: tf.Tensor, state: Tensors) -> tuple[tf.Tensor, Tensors]:
    """Unrolls one batch shard. The custom gradient computes the weight gradients in one matmul for the whole window."""

    @tf.custom_gradient
    def run_layer(*arguments: tf.Tensor) -> tuple[Tensors, Callable[..., Tensors]]:
        # Without stop_gradient, a tape would also trace backward passes for the compiled functions.
        inputs, kernel, recurrent_kernel, bias, *state = map(tf.stop_gradient, arguments)
        xu = _project_inputs(inputs, kernel)
        outputs, final_state, hw, states = _run_forward_pass(cell, xu, recurrent_kernel, bias, tuple(state))

        def compute_gradients(d_outputs: tf.Tensor, *d_final_state: tf.Tensor) -> Tensors:
            d_matmuls, operands, d_state = _run_backward_pass(
                cell, _CellInputs(xu, hw, states), inputs, recurrent_kernel, bias, d_outputs, d_final_state
            )
            d_inputs = tf.reshape(tf.matmul(d_matmuls[0], kernel, transpose_b=True), inputs.shape)
            # The previous layer's backward pass needs only d_inputs, so it can run concurrently with these matmuls.
            with tf.control_dependencies([d_inputs]):
                d_weights = tf.concat(list(map(tf.matmul, operands, d_matmuls, strict=True)), axis=0)
            row_counts = [kernel.shape[0], -1, recurrent_kernel.shape[0]]
            d_kernel, d_bias, d_recurrent_kernel = tf.split(d_weights, row_counts)
            return d_inputs, d_kernel, d_recurrent_kernel, tf.reshape(cast_to_float32(d_bias), bias.shape), *d_state

        return (outputs, *final_state), compute_gradients

    outputs, *final_state = run_layer(inputs, *weights, *state)
    return outputs, tuple(final_state)


@jit_compile
def _run_forward_pass(
    cell: Cell, xu: tf.Tensor, recurrent_kernel: tf.Tensor, bias: tf.Tensor, initial_state: Tensors
) -> tuple[tf.Tensor, Tensors, tf.Tensor, Tensors]:
    """Runs the time loop on `xu` [T, B, gates * H].

    Returns:
        The outputs [T, B, H], the final state, h·W [T, B, gates * H], and the state before each step, each [T, B, H].
    """
    if recurrent_kernel.shape.num_elements() <= _MAX_FLOAT32_KERNEL_SIZE:
        recurrent_kernel = cast_to_float32(recurrent_kernel)

    def run_forward_step(t: tf.Tensor | int, state: Tensors) -> tuple[Tensors, Any]:
        hw = tf.cast(tf.cast(state[0], recurrent_kernel.dtype) @ recurrent_kernel, xu.dtype)
        saved_state = (tf.cast(state[0], xu.dtype), *state[1:])
        next_state = cell.step(cast_to_float32(xu[t]), cast_to_float32(hw), bias, state)
        return next_state, (hw, saved_state)

    _, output_template = run_forward_step(0, initial_state)
    final_state, (hw, states) = _scan_steps(run_forward_step, xu.shape[0], initial_state, output_template)
    # The output of step t is the h that was saved before step t + 1.
    outputs = tf.concat([states[0][1:], tf.cast(final_state[0], xu.dtype)[None]], axis=0)
    return outputs, final_state, hw, states


@jit_compile
def _run_backward_pass(
    cell: Cell,
    cell_inputs: _CellInputs,
    inputs: tf.Tensor,
    recurrent_kernel: tf.Tensor,
    bias: tf.Tensor,
    d_outputs: tf.Tensor,
    d_final_state: Tensors,
) -> tuple[Tensors, Tensors, Tensors]:
    """Backpropagates `d_outputs` [T, B, H] and `d_final_state` through time.

    A cell with one bias uses only x·U + b + h·W, which is a single matmul of [x, 1, h] and [U; b; W]. A cell with two
    biases has two matmuls, whose left operands are [x, 1] and [1, h].

    Returns:
        The gradient of each matmul's result, [T * B, gates * H]; each matmul's left operand, transposed; and the
        gradient of the initial state.
    """
    dtype = d_outputs.dtype
    has_single_bias = len(bias.shape) == 1
    # XLA's bfloat16 matmul is fastest with W in its stored layout, and its float32 matmul with W transposed in advance.
    transpose_in_matmul = dtype == tf.bfloat16
    backward_kernel = recurrent_kernel if transpose_in_matmul else tf.transpose(recurrent_kernel)

    def run_backward_step(t: tf.Tensor | int, d_state: Tensors) -> tuple[Tensors, Tensors]:
        step_inputs = tf.nest.map_structure(lambda sequence: cast_to_float32(sequence[t]), cell_inputs)
        xu, hw, previous_state = step_inputs
        with tf.GradientTape() as tape:
            tape.watch(step_inputs)
            state = cell.step(xu, hw, bias, previous_state)
        d_state = (d_state[0] + cast_to_float32(d_outputs[t]), *d_state[1:])
        d_xu, d_hw, d_state = tape.gradient(state, step_inputs, d_state, unconnected_gradients="zero")
        # With a single bias, d_hw equals d_xu.
        distinct_gradients = [d_xu] if has_single_bias else [d_xu, d_hw]
        d_matmuls = tuple(tf.cast(gradient, dtype) for gradient in distinct_gradients)
        d_h = d_state[0] + cast_to_float32(tf.matmul(d_matmuls[-1], backward_kernel, transpose_b=transpose_in_matmul))
        return (d_h, *d_state[1:]), d_matmuls

    _, output_template = run_backward_step(0, d_final_state)
    d_initial_state, d_matmuls = _scan_steps(
        run_backward_step, d_outputs.shape[0], d_final_state, output_template, reverse=True
    )
    ones = tf.ones_like(inputs[..., :1])
    previous_h = cell_inputs.states[0]
    operand_blocks = [[inputs, ones, previous_h]] if has_single_bias else [[inputs, ones], [ones, previous_h]]
    flat_d_matmuls = tuple(flatten_to_rows(gradient) for gradient in d_matmuls)
    operands = tuple(flatten_and_transpose(tf.concat(blocks, axis=2)) for blocks in operand_blocks)
    return flat_d_matmuls, operands, d_initial_state


def _project_inputs(inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """Returns x·U [T, B, gates * H] for `inputs` [T, B, F], computed in one matmul."""
    shape = tf.shape(inputs)
    return tf.reshape(flatten_to_rows(inputs) @ kernel, [shape[0], shape[1], kernel.shape[1]])


def _scan_steps(
    step_function: Callable[[Any, Any], tuple[Any, Any]],
    length: Any,
    carry: Any,
    output_template: Any,
    reverse: bool = False,
    step_count: tf.Tensor | None = None,
) -> tuple[Any, Any]:
    """Runs `carry, outputs = step_function(t, carry)` for `length` steps. Returns the last carry and stacked outputs.

    Args:
        output_template: Tensors with the structure, shapes and dtypes of one step's outputs.
        step_count: If set, the loop stops after this many steps, and the remaining outputs are zero.
    """
    iteration_limit = length if step_count is None else step_count

    def create_array(output: tf.Tensor) -> tf.TensorArray:
        return tf.TensorArray(output.dtype, length, element_shape=output.shape)

    def run_step(iteration: tf.Tensor, carry: Any, arrays: Any) -> tuple[tf.Tensor, Any, Any]:
        t = length - 1 - iteration if reverse else iteration
        carry, outputs = step_function(t, carry)
        next_iteration = iteration + 1
        arrays = tf.nest.map_structure(lambda array, output: array.write(t, output), arrays, outputs)
        return next_iteration, carry, arrays

    arrays = tf.nest.map_structure(create_array, output_template)
    _, carry, arrays = tf.while_loop(
        lambda iteration, *_: iteration < iteration_limit,
        run_step,
        (tf.constant(0), carry, arrays),
        maximum_iterations=length,
    )
    return carry, tf.nest.map_structure(lambda array: array.stack(), arrays)
