"""Measures how long the phases of a run take on this machine."""

import math
import timeit
from typing import NamedTuple

import tensorflow as tf

from tf_ptb.config import Config
from tf_ptb.text.corpus import Corpus
from tf_ptb.training.evaluation.split_evaluator import SplitEvaluator
from tf_ptb.training.loop import Schedule, TrainingLoop
from tf_ptb.training.precision import resolve_precision

# The time to write an epoch's summaries, checkpoint and best model.
_SAVE_SECONDS = 0.4
# The first sample and the export are mostly tracing, so they take a multiple of the training step's compile time.
_SAMPLE_TO_COMPILE_RATIO = 0.8
_EXPORT_TO_COMPILE_RATIO = 1.5
# A training step costs 3 MACs per weight per token.
TRAINING_TO_FORWARD_MAC_RATIO = 3
# The fraction of the benchmark matmul's throughput that a training step reaches.
_MATMUL_UTILIZATION = {"float32": 0.9, "bfloat16": 0.6}
# About the size of one time step's matmul.
_BENCHMARK_ROWS = 128
_BENCHMARK_KERNEL_SHAPE = (512, 2048)
_BENCHMARK_CALLS = 5
_BENCHMARK_REPEATS = 10


class PhaseDurations(NamedTuple):
    """The seconds of one training step, of evaluating each held-out split, and of compiling the step."""

    step: float
    validation: float
    test: float
    compilation: float

    def rescale_to_step(self, seconds_per_step: float) -> PhaseDurations:
        """Returns the durations on a machine whose step now takes `seconds_per_step`."""
        # Only a slowdown carries over: steps speed up as oneDNN caches their shapes, and the other phases do not.
        slowdown = max(seconds_per_step / self.step, 1)
        return PhaseDurations(
            seconds_per_step, slowdown * self.validation, slowdown * self.test, slowdown * self.compilation
        )

    def estimate_epoch_seconds(self, schedule: Schedule) -> float:
        return schedule.steps_per_epoch * self.step + self._estimate_evaluation_seconds(schedule.config)

    def estimate_first_sample_seconds(self) -> float:
        return _SAMPLE_TO_COMPILE_RATIO * self.compilation

    def estimate_final_seconds(self, config: Config) -> float:
        """Returns the time to evaluate a partial last epoch, and then to test and export concurrently."""
        export_seconds = _EXPORT_TO_COMPILE_RATIO * self.compilation
        return self._estimate_evaluation_seconds(config) + math.hypot(self.test, export_seconds)

    def _estimate_evaluation_seconds(self, config: Config) -> float:
        return self.validation + (self.test if config.test_each_epoch else 0) + _SAVE_SECONDS


def profile_phases(loop: TrainingLoop, corpus: Corpus, seconds: float) -> PhaseDurations:
    """Times about `seconds` of dry-run steps and a part of each held-out split. The weights do not change."""
    cold_step_seconds = loop.benchmark_steps()
    warm_step_seconds = loop.benchmark_steps()
    step_count = min(math.ceil(seconds / warm_step_seconds), loop.batches.steps_per_epoch)
    evaluator = SplitEvaluator(loop.model, corpus, loop.model.batch_size)
    return PhaseDurations(
        loop.benchmark_steps(step_count) / step_count,
        *evaluator.estimate_durations(),
        compilation=max(cold_step_seconds - warm_step_seconds, 0),
    )


def estimate_budget_macs_per_second(precision: str) -> float:
    """Estimates training throughput, in forward MACs per second, from one matmul and before a model exists."""
    dtype = resolve_precision(precision)
    inputs = tf.ones([_BENCHMARK_ROWS, _BENCHMARK_KERNEL_SHAPE[0]], dtype)
    kernel = tf.ones(_BENCHMARK_KERNEL_SHAPE, dtype)
    durations = timeit.repeat(
        lambda: tf.matmul(inputs, kernel)[0, 0].numpy(), number=_BENCHMARK_CALLS, repeat=_BENCHMARK_REPEATS
    )
    macs_per_second = _BENCHMARK_CALLS * _BENCHMARK_ROWS * math.prod(_BENCHMARK_KERNEL_SHAPE) / min(durations)
    return _MATMUL_UTILIZATION[dtype.name] * macs_per_second / TRAINING_TO_FORWARD_MAC_RATIO
