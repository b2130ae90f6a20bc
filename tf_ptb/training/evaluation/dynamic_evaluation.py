"""Dynamic evaluation (Krause et al., 2018): a copy of the model is trained on each window after scoring it."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_ptb.model import LanguageModel, memory
from tf_ptb.model.gradient_registry import release_custom_gradients
from tf_ptb.model.kernels.xla import flatten_to_rows, jit_compile
from tf_ptb.model.language_model import ParameterRole


class _RMSpropConfig(NamedTuple):
    learning_rate: float
    epsilon: float


# These hyperparameters were tuned on PTB's validation split.
BPTT_LENGTH = 20
_RMSPROP_CONFIGS = {
    ParameterRole.HIDDEN_MATRIX: _RMSpropConfig(learning_rate=3e-4, epsilon=3e-4),
    # With a small epsilon, the embeddings of tokens absent from the text would get updates as large as any other.
    ParameterRole.EMBEDDING: _RMSpropConfig(learning_rate=3.5e-4, epsilon=3e-3),
}
_SECOND_MOMENT_DECAY = 0.999
_DECAY_TO_INITIAL_WEIGHTS = 0.005  # The fraction of the difference from the initial weights that each update removes.


class _AdaptedParameter(NamedTuple):
    weights: tf.Variable
    initial_weights: tf.Variable
    second_moment: tf.Variable
    learning_rate: float
    epsilon: float


class DynamicEvaluator:
    """Scores one text while adapting a copy of `model` to it. Neither `model` nor the copy's biases are updated."""

    def __init__(self, model: LanguageModel) -> None:
        memory.require_memory_to_adapt(model.architecture, model.vocab_size)
        self._adapted_model = LanguageModel(model.vocab_size, model.architecture)
        self._adapted_model.set_parameters(model.get_parameters())
        self._parameters = []
        for parameter, initial_parameter in zip(self._adapted_model.parameters, model.parameters, strict=True):
            if parameter.role not in _RMSPROP_CONFIGS:
                continue
            second_moment = tf.Variable(tf.zeros(parameter.variable.shape))
            learning_rate, epsilon = _RMSPROP_CONFIGS[parameter.role]
            self._parameters.append(
                _AdaptedParameter(parameter.variable, initial_parameter.variable, second_moment, learning_rate, epsilon)
            )
        self._step_count = tf.Variable(0.0)
        self._train_step = tf.function(self._run_train_step, autograph=False)

    def score_tokens(
        self, inputs: np.ndarray, targets: np.ndarray, state: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Scores the next N tokens of the text, and updates the weights after each window of `BPTT_LENGTH`.

        `inputs` and `targets` are int32 [N], and `state` is [1, S]. N must be a multiple of `BPTT_LENGTH`, except at
        the end of the text. Returns the features [N, H], the target log-probabilities [N] and the final state.
        """
        features = []
        log_probs = []
        for window_inputs, window_targets in zip(
            _split_into_windows(inputs), _split_into_windows(targets), strict=True
        ):
            window_features, window_log_probs, state = self._train_step(window_inputs, window_targets, state)
            features.append(window_features)
            log_probs.append(window_log_probs)
        token_count = len(inputs)
        return tf.concat(features, 0)[:token_count], tf.concat(log_probs, 0)[:token_count], state

    def _run_train_step(self, inputs: tf.Tensor, targets: tf.Tensor, state: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """Scores one window, then updates the weights. `inputs` and `targets` are int32 [BPTT_LENGTH]."""
        with release_custom_gradients(), tf.GradientTape() as tape:
            features, state = self._adapted_model.compute_features(inputs[:, None], state, training=True)
            log_probs = self._adapted_model.compute_target_log_probs(flatten_to_rows(features), targets, training=True)
            loss = -tf.reduce_mean(log_probs)
        step = self._step_count.assign_add(1)
        gradients = tape.gradient(loss, [parameter.weights for parameter in self._parameters])
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            _apply_rmsprop_update(tf.convert_to_tensor(gradient), step, *parameter)
        return flatten_to_rows(features), log_probs, state


def _split_into_windows(ids: np.ndarray) -> np.ndarray:
    """Pads `ids`, [N], with zeros and reshapes it to [windows, BPTT_LENGTH]."""
    return np.pad(ids, (0, -len(ids) % BPTT_LENGTH)).reshape(-1, BPTT_LENGTH)


@jit_compile
def _apply_rmsprop_update(
    gradient: tf.Tensor,
    step: tf.Tensor,
    weights: tf.Variable,
    initial_weights: tf.Variable,
    second_moment: tf.Variable,
    learning_rate: float,
    epsilon: float,
) -> None:
    """Applies a bias-corrected RMSprop update to `weights`, and decays them toward `initial_weights`."""
    second_moment.assign(_SECOND_MOMENT_DECAY * second_moment + (1 - _SECOND_MOMENT_DECAY) * gradient * gradient)
    update = learning_rate * gradient / (tf.sqrt(second_moment / (1 - _SECOND_MOMENT_DECAY**step)) + epsilon)
    weights.assign_add(_DECAY_TO_INITIAL_WEIGHTS * (initial_weights - weights) - update)
