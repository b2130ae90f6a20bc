"""SGD, AdamW and Muon, each compiled with XLA so that a weight and its bfloat16 gradient are read once.

Keras's optimizers would need float32 copies of the clipped gradients, and would all-reduce them a second time.
"""

import math

import tensorflow as tf

from tf_ptb.config import Config
from tf_ptb.model.kernels.xla import cast_to_float32, jit_compile
from tf_ptb.model.language_model import Parameter, ParameterRole
from tf_ptb.training.gradients import Gradient

_ADAM_EPSILON = 1e-7
_MUON_MOMENTUM = 0.85
# The RMS of a Muon update relative to the learning rate, so that Muon and AdamW can use the same one
# (Liu et al., 2025).
_MUON_UPDATE_RMS = 0.4
# Keller Jordan's coefficients. Three iterations train as well as his five.
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_ITERATIONS = 3
_NEWTON_SCHULZ_EPSILON = 1e-7
# Orthogonalizing all rows of a wide layer together would take longer than the rest of the step.
_ROWS_PER_BLOCK = 64
# Polynomial-decay averaging (Shamir and Zhang, 2013) weights step t by about t to this power, so it does not
# depend on the total step count.
_AVERAGING_POWER = 6


class Optimizer:
    """Applies `config.optimizer` to `parameters`. With `muon`, hidden matrices use Muon and the rest use AdamW."""

    def __init__(self, config: Config, parameters: list[Parameter], precision: str) -> None:
        self._config = config
        self._parameters = parameters
        self._compute_dtype = tf.as_dtype(precision)
        self._moments = [
            [_create_slot(parameter) for _ in range(self._count_moments(parameter.role))] for parameter in parameters
        ]
        # The running averages generalize better than the noisy trained weights.
        self.averages = [_create_slot(parameter) for parameter in parameters] if config.average_weights else []

    @property
    def slots(self) -> list[tf.Variable]:
        """The optimizer's state variables, in checkpoint order."""
        return [*tf.nest.flatten(self._moments), *self.averages]

    def apply_gradients(
        self, gradients: list[Gradient], gradient_scale: tf.Tensor, learning_rate: tf.Tensor, step: tf.Tensor
    ) -> None:
        """Updates the parameters in place.

        Args:
            gradients: One gradient per parameter, in the same order and of the same shape.
            gradient_scale: float32 scalar that multiplies every gradient.
            learning_rate: float32 scalar.
            step: int32 scalar, the zero-based index of this step.
        """
        config = self._config
        variables = [parameter.variable for parameter in self._parameters]
        variables, moments, averages = tf.nest.map_structure(
            _get_replica_variable, (variables, self._moments, self.averages)
        )
        if config.optimizer == "sgd":
            _apply_sgd_update(variables, gradients, learning_rate * gradient_scale)
        else:
            betas = (config.beta_1, config.beta_2)
            for parameter, variable, slots, gradient in zip(
                self._parameters, variables, moments, gradients, strict=True
            ):
                weight_decay = 0.0 if parameter.role is ParameterRole.BIAS else config.weight_decay
                if self._uses_muon(parameter.role):
                    _apply_muon_update(
                        variable, *slots, gradient, gradient_scale, learning_rate, weight_decay, self._compute_dtype
                    )
                else:
                    dense_gradient = tf.convert_to_tensor(gradient)
                    _apply_adamw_update(
                        variable, *slots, dense_gradient, gradient_scale, learning_rate, weight_decay, betas, step
                    )
        if averages:
            _update_weight_averages(averages, variables, step)

    def _uses_muon(self, role: ParameterRole) -> bool:
        return self._config.optimizer == "muon" and role is ParameterRole.HIDDEN_MATRIX

    def _count_moments(self, role: ParameterRole) -> int:
        if self._config.optimizer == "sgd":
            return 0
        return 1 if self._uses_muon(role) else 2


def _create_slot(parameter: Parameter) -> tf.Variable:
    return tf.Variable(tf.zeros(parameter.variable.shape), trainable=False)


def _get_replica_variable(variable: tf.Variable) -> tf.Variable:
    """Returns the current replica's component of a mirrored variable, or `variable` if it is not mirrored.

    A compiled function that is passed a mirrored variable keeps updating the one that it was first traced with.
    """
    if not isinstance(variable, tf.distribute.DistributedValues):
        return variable
    components = tf.distribute.get_strategy().experimental_local_results(variable)
    replica_id = tf.get_static_value(tf.distribute.get_replica_context().replica_id_in_sync_group)
    return components[replica_id % len(components)]


@jit_compile
def _apply_sgd_update(variables: list[tf.Variable], gradients: list[Gradient], learning_rate: tf.Tensor) -> None:
    """Subtracts `learning_rate` times each gradient from its variable.

    Outside XLA, one sparse update would make TensorFlow copy the embedding on every later read.
    """
    for variable, gradient in zip(variables, gradients, strict=True):
        if isinstance(gradient, tf.IndexedSlices):
            variable.scatter_sub(tf.IndexedSlices(learning_rate * gradient.values, gradient.indices))
        else:
            variable.assign_sub(learning_rate * cast_to_float32(gradient))


@jit_compile
def _update_weight_averages(averages: list[tf.Variable], variables: list[tf.Variable], step: tf.Tensor) -> None:
    interpolation_weight = (_AVERAGING_POWER + 1) / (cast_to_float32(step) + _AVERAGING_POWER + 1)
    for average, variable in zip(averages, variables, strict=True):
        average.assign_add(interpolation_weight * (variable - average))


@jit_compile
def _apply_adamw_update(
    variable: tf.Variable,
    first_moment: tf.Variable,
    second_moment: tf.Variable,
    gradient: tf.Tensor,
    gradient_scale: tf.Tensor,
    learning_rate: tf.Tensor,
    weight_decay: float,
    betas: tuple[float, float],
    step: tf.Tensor,
) -> None:
    beta_1, beta_2 = betas
    gradient = gradient_scale * cast_to_float32(gradient)
    step_count = cast_to_float32(step + 1)
    first_moment.assign(beta_1 * first_moment + (1 - beta_1) * gradient)
    second_moment.assign(beta_2 * second_moment + (1 - beta_2) * gradient * gradient)
    bias_corrected_lr = learning_rate * tf.sqrt(1 - beta_2**step_count) / (1 - beta_1**step_count)
    decayed_weights = (1 - learning_rate * weight_decay) * variable
    update = bias_corrected_lr * first_moment / (tf.sqrt(second_moment) + _ADAM_EPSILON)
    variable.assign(decayed_weights - update)


@jit_compile
def _apply_muon_update(
    variable: tf.Variable,
    momentum: tf.Variable,
    gradient: tf.Tensor,
    gradient_scale: tf.Tensor,
    learning_rate: tf.Tensor,
    weight_decay: float,
    compute_dtype: tf.DType,
) -> None:
    gradient = gradient_scale * cast_to_float32(gradient)
    momentum.assign(_MUON_MOMENTUM * momentum + gradient)
    direction = _orthogonalize_row_blocks(gradient + _MUON_MOMENTUM * momentum, compute_dtype)
    decayed_weights = (1 - learning_rate * weight_decay) * variable
    variable.assign(decayed_weights - learning_rate * _MUON_UPDATE_RMS * direction)


def _orthogonalize_row_blocks(matrix: tf.Tensor, compute_dtype: tf.DType) -> tf.Tensor:
    """Approximately orthogonalizes each block of rows of `matrix` by Newton-Schulz iteration.

    `matrix` and the result are float32 [rows, columns]. The result is scaled so that its RMS is near 1.
    """
    row_count, column_count = matrix.shape
    block_count = math.ceil(row_count / _ROWS_PER_BLOCK)
    padded_matrix = tf.pad(matrix, [[0, -row_count % block_count], [0, 0]])
    blocks = tf.cast(tf.reshape(padded_matrix, [block_count, -1, column_count]), compute_dtype)

    # Each iteration multiplies a block by a polynomial of its Gram matrix, so all of them can run on that smaller
    # matrix. Its rounding error grows 12-fold per iteration: three are safe in bfloat16, and five would not be.
    gram = cast_to_float32(tf.matmul(blocks, blocks, transpose_b=True))
    identity = tf.eye(blocks.shape[1])
    frobenius_norm = tf.sqrt(tf.reduce_sum(gram * identity, axis=(1, 2), keepdims=True)) + _NEWTON_SCHULZ_EPSILON
    gram = gram / frobenius_norm**2
    transform = identity / frobenius_norm
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(_NEWTON_SCHULZ_ITERATIONS):
        polynomial = a * identity + b * gram + c * gram @ gram
        gram = polynomial @ gram @ polynomial
        transform = polynomial @ transform

    orthogonal_blocks = cast_to_float32(tf.cast(transform, compute_dtype) @ blocks)
    return math.sqrt(max(blocks.shape[1:])) * tf.reshape(orthogonal_blocks, [-1, column_count])[:row_count]
