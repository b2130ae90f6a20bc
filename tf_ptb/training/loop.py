"""The custom tf.function loop: it carries state across batches, clips by global norm and follows the staircase.

trainer.py calls it, and adds validation, checkpoints and reporting. To step through it in a debugger, call
`tf.config.run_functions_eagerly(True)` first.
"""

import dataclasses
import time
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_ptb.config import Config
from tf_ptb.config.schedule_history import EarlierPlan, parse_schedule_history
from tf_ptb.model import LanguageModel
from tf_ptb.model.gradient_registry import release_custom_gradients
from tf_ptb.text.batches import Batches
from tf_ptb.training.gradients import Gradient, compute_global_norm, deduplicate_sparse_gradient, strip_float32_cast
from tf_ptb.training.optimizers import Optimizer

# The fraction of a linear schedule before the learning rate starts to decay.
_CONSTANT_LR_FRACTION = 0.3
_MAX_STEPS = 2**31 - 1


class StepMetrics(NamedTuple):
    """The metrics of consecutive steps, each [step_count]."""

    learning_rates: np.ndarray
    losses: np.ndarray  # In nats per token.
    gradient_norms: np.ndarray  # Before clipping.
    clipped: np.ndarray  # 1 if the step's gradients were clipped, else 0.


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The length of a run and its learning rate at each step."""

    config: Config
    steps_per_epoch: int

    @property
    def last_step(self) -> int:
        step_count = max(round(self.config.total_epoch * self.steps_per_epoch), 1)
        return min(step_count, self.config.max_steps or _MAX_STEPS)

    def get_learning_rates(self, steps: np.ndarray) -> np.ndarray:
        """Returns the learning rates, [N], of the zero-based `steps`, int [N]."""
        config = self.config
        current_plan = EarlierPlan(_MAX_STEPS, config.total_epoch, config.schedule)
        learning_rates = np.zeros(steps.shape)
        start_step = 0
        start_rate = config.learning_rate
        # When --minutes changes a run's length, the new plan continues from the learning rate that was reached.
        for plan in [*parse_schedule_history(config.schedule_history), current_plan]:
            if start_step < plan.total_epoch * self.steps_per_epoch:
                decayed_rates = self._decay_learning_rate(plan, start_step, start_rate, steps)
                learning_rates = np.where(steps >= start_step, decayed_rates, learning_rates)
                start_rate = max(
                    float(self._decay_learning_rate(plan, start_step, start_rate, np.array(plan.end_step))), 0
                )
            start_step = plan.end_step
        return learning_rates

    def _decay_learning_rate(
        self, plan: EarlierPlan, start_step: int, start_rate: float, steps: np.ndarray
    ) -> np.ndarray:
        """Returns the learning rates of `steps` under a `plan` that takes effect at `start_step` with `start_rate`."""
        config = self.config
        if plan.schedule == "staircase":
            epochs = steps // self.steps_per_epoch + 1
            staircase = config.learning_rate * config.lr_decay ** np.maximum(epochs - config.max_epoch, 0)
            return np.minimum(staircase, start_rate)
        step_count = plan.total_epoch * self.steps_per_epoch
        decay_start = max(start_step / step_count, _CONSTANT_LR_FRACTION)
        return start_rate * np.minimum((1 - steps / step_count) / (1 - decay_start), 1)


class TrainingLoop:
    """Trains `model` on `batches` by truncated BPTT. The step number determines the batch and the dropout masks."""

    def __init__(self, model: LanguageModel, batches: Batches, config: Config, eos_id: int = -1) -> None:
        self.model = model
        self.batches = batches
        self.optimizer = Optimizer(config, model.parameters, model.precision)
        self._config = config
        self._eos_id = eos_id
        signature = [
            tf.TensorSpec([config.batch_size, None], tf.int32, "ids"),
            tf.TensorSpec([], tf.int32, "first_step"),
            tf.TensorSpec([None], tf.float32, "learning_rates"),
        ]
        self._compiled_steps = tf.function(self._trace_steps, signature, autograph=False)

    def train_steps(self, schedule: Schedule, first_step: int, max_step_count: int) -> StepMetrics:
        """Runs up to `max_step_count` steps from `first_step`, stopping at the end of the epoch or of the run."""
        epoch, batch_index = divmod(first_step, schedule.steps_per_epoch)
        if batch_index == 0:
            self.model.reset_states()
        step_count = min(max_step_count, schedule.steps_per_epoch - batch_index, schedule.last_step - first_step)
        ids = self.batches.get_window(batch_index, step_count, epoch, schedule.config.permute_segments)
        return self.run_steps(ids, first_step, schedule.get_learning_rates(first_step + np.arange(step_count)))

    def run_steps(self, ids: np.ndarray, first_step: int, learning_rates: np.ndarray) -> StepMetrics:
        """Runs N steps in one graph call, which is 8% faster on `small` than a call per step.

        Args:
            ids: int32 [B, N * T + 1].
            first_step: The number of the first step, from 0.
            learning_rates: [N].
        """
        inputs = tf.constant(ids), tf.constant(first_step), tf.constant(np.float32(learning_rates))
        return StepMetrics(learning_rates, *self._compiled_steps(*inputs).numpy().T)

    def _trace_steps(self, ids: tf.Tensor, first_step: tf.Tensor, learning_rates: tf.Tensor) -> tf.Tensor:
        """The tf.function behind `run_steps`. Each step starts from the previous step's final state."""
        batch_size = self._config.batch_size
        bptt_length = self._config.num_steps
        step_count = tf.size(learning_rates)

        def run_step(i: tf.Tensor, state: tf.Tensor, metrics: tf.TensorArray) -> tuple[tf.Tensor, ...]:
            window = tf.slice(ids, [0, i * bptt_length], [batch_size, bptt_length + 1])
            step_metrics, state = self.train_step(window, state, first_step + i, learning_rates[i])
            return i + 1, state, metrics.write(i, step_metrics)

        loop_variables = tf.constant(0), tf.convert_to_tensor(self.model.state), tf.TensorArray(tf.float32, step_count)
        _, state, metrics = tf.while_loop(lambda i, *_: i < step_count, run_step, loop_variables, parallel_iterations=1)
        self.model.state.assign(state)
        return metrics.stack()

    def train_step(
        self, window: tf.Tensor, state: tf.Tensor, step: tf.Tensor, learning_rate: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Updates the weights on `window`, int32 [B, T + 1], starting from `state`, [B, S].

        Returns the loss, gradient norm and clipping indicator as one tensor, [3], and the next state.
        """
        config = self._config
        if config.reset_at_lines:
            state = tf.where(window[:, :1] == self._eos_id, 0.0, state)
        loss, gradients, state = self.compute_gradients(window, state, step)
        gradients = [
            deduplicate_sparse_gradient(gradient)
            if isinstance(gradient, tf.IndexedSlices)
            else strip_float32_cast(gradient)
            for gradient in gradients
        ]
        # The paper averages the loss over the batch. Scaling the norm limit instead saves a pass over the gradients.
        scale, norm = compute_clip_scale(gradients, get_max_grad_norm(config, step) * config.batch_size)
        self.optimizer.apply_gradients(gradients, scale / config.batch_size, learning_rate, step)
        token_count = config.batch_size * config.num_steps
        return tf.stack([loss / token_count, norm / config.batch_size, tf.cast(scale < 1, tf.float32)]), state

    def compute_gradients(
        self, window: tf.Tensor, state: tf.Tensor, step: tf.Tensor
    ) -> tuple[tf.Tensor, list[Gradient], tf.Tensor]:
        """Returns the loss summed over `window`, int32 [B, T + 1], its gradients, and the next state, [B, S]."""
        inputs = window[:, :-1]
        targets = window[:, 1:]
        dropout_seed = tf.stack([self._config.seed, step])
        with release_custom_gradients(), tf.GradientTape() as tape:
            log_probs, state = self.model(inputs, state, training=True, targets=targets, seed=dropout_seed)
            loss = -tf.reduce_sum(log_probs)
            regularized_loss = loss + targets.shape.num_elements() * sum(self.model.losses)
        gradients = tape.gradient(regularized_loss, [parameter.variable for parameter in self.model.parameters])
        return loss, gradients, state

    def benchmark_steps(self, step_count: int = 1) -> float:
        """Returns the seconds of a dry run of `step_count` steps: the learning rate is 0 and state is restored."""
        variables = [self.model.state, *self.optimizer.slots]
        saved_values = [variable.numpy() for variable in variables]
        start_time = time.perf_counter()
        self.run_steps(self.batches.get_window(0, step_count), 0, np.zeros(step_count))
        seconds = time.perf_counter() - start_time
        for variable, value in zip(variables, saved_values, strict=True):
            variable.assign(value)
        return seconds

    def warm_up(self) -> None:
        """Compiles the graph with a dry run, so that compilation is not timed as training."""
        if not tf.config.functions_run_eagerly():
            self.benchmark_steps()


def compute_clip_scale(gradients: list[Gradient], max_norm: tf.Tensor | float) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the scale that limits the global norm of `gradients` to `max_norm`, and the unscaled norm.

    The optimizer applies the scale as it reads each gradient, whereas tf.clip_by_global_norm would copy them all.
    """
    norm = compute_global_norm(gradients)
    return tf.minimum(max_norm / norm, 1.0), norm


def get_max_grad_norm(config: Config, step: tf.Tensor) -> tf.Tensor | float:
    """Returns the clipping norm of `step`, which rises linearly from half over any `clip_warmup_steps`."""
    if not config.clip_warmup_steps:
        return config.max_grad_norm
    return config.max_grad_norm * tf.minimum(0.5 + 0.5 * tf.cast(step, tf.float32) / config.clip_warmup_steps, 1.0)
