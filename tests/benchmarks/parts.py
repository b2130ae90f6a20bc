"""Times the phases of a training step, and the step's lower bound at peak matmul throughput.

python -m tests.benchmarks.parts ROW...
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import tensorflow as tf

from tests.benchmarks.ours import create_workload, measure_peak_matmul_flops
from tests.benchmarks.rows import build_rows
from tests.support import create_model
from tf_ptb.text.batches import Batches
from tf_ptb.training.gradients import compute_global_norm, deduplicate_sparse_gradient, strip_float32_cast
from tf_ptb.training.loop import TrainingLoop
from tf_ptb.training.precision import resolve_precision

_MIN_REPEATS = 3
_MAX_REPEATS = 50
_TARGET_SECONDS = 0.4
# Full steps are timed for `_MIN_STEP_COUNT` steps, plus as many as fit in this many FLOPs, up to one epoch.
_STEP_BUDGET_FLOPS = 2e11
_MIN_STEP_COUNT = 2


def measure_median_seconds(function, *arguments):
    graph_function = tf.function(function, autograph=False)
    graph_function(*arguments)
    seconds = []
    while len(seconds) < _MIN_REPEATS or (sum(seconds) < _TARGET_SECONDS and len(seconds) < _MAX_REPEATS):
        start_time = time.perf_counter()
        graph_function(*arguments)
        seconds.append(time.perf_counter() - start_time)
    return statistics.median(seconds)


def measure_graph_seconds(function, *arguments):
    """Returns the median duration of `function` as a graph, minus the overhead of calling an empty graph."""
    total_seconds = measure_median_seconds(function, *arguments)
    return total_seconds - measure_median_seconds(lambda *_: tf.zeros([]), *arguments)


def preprocess_gradients(gradients):
    """Converts `gradients` to the form that `TrainingLoop.train_step` passes to the optimizer."""
    return [
        deduplicate_sparse_gradient(gradient)
        if isinstance(gradient, tf.IndexedSlices)
        else strip_float32_cast(gradient)
        for gradient in gradients
    ]


def make_gradient_function(function):
    """Returns a function that runs the forward and backward passes of `function`."""

    def compute_gradients(inputs):
        sources = [inputs] if inputs.dtype.is_floating else []
        with tf.GradientTape() as tape:
            tape.watch(sources)
            outputs = function(inputs)
        return preprocess_gradients(tape.gradient(outputs, [*sources, *tape.watched_variables()]))

    return compute_gradients


def profile_training_step(workload):
    """Returns the seconds of a step, its lower bound, the recurrent stack, the output layer and the update."""
    config = workload.config
    model = create_model(config, len(workload.tokens), resolve_precision(config.precision).name)
    loop = TrainingLoop(model, Batches(workload.train_ids, config.batch_size, config.num_steps), config)
    tokens_per_batch = loop.batches.tokens_per_batch
    flops_per_step = workload.flops_per_word * tokens_per_batch
    step_count = min(_MIN_STEP_COUNT + int(_STEP_BUDGET_FLOPS / flops_per_step), loop.batches.steps_per_epoch)
    loop.benchmark_steps()  # Keep compilation out of the timing.
    step_seconds = loop.benchmark_steps(step_count) / step_count

    window = tf.constant(loop.batches.get_window(0, 1))
    ids = tf.transpose(window[:, 1:])
    state = model.initial_state(config.batch_size)
    zero = tf.constant(0)
    features = tf.cast(tf.random.uniform([tokens_per_batch, config.hidden_size]), model.precision)

    def run_recurrent_stack(input_ids):
        return model.compute_features(input_ids, state, True, [zero, zero])[0]

    def run_output_layer(input_features):
        return model.compute_target_log_probs(input_features, tf.reshape(ids, [-1]), True)

    @tf.function(autograph=False)
    def compute_step_gradients():
        _, gradients, _ = loop.compute_gradients(window, state, zero)
        return preprocess_gradients(gradients)

    def apply_update(gradients):
        return loop.optimizer.apply_gradients(gradients, compute_global_norm(gradients), 0.0, zero)

    stack_seconds = measure_graph_seconds(make_gradient_function(run_recurrent_stack), ids)
    output_seconds = measure_graph_seconds(make_gradient_function(run_output_layer), features)
    update_seconds = measure_graph_seconds(apply_update, compute_step_gradients())
    lower_bound_seconds = flops_per_step / measure_peak_matmul_flops(workload)
    return step_seconds, lower_bound_seconds, stack_seconds, output_seconds, update_seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="+", help="names of training rows")
    print("| row | step, ms | lower bound | embedding and recurrence | output layer | norm and update |")
    print("|---" * 6 + "|")
    rows = build_rows(seed=0)
    with tempfile.TemporaryDirectory() as directory:
        for row_name in parser.parse_args().rows:
            durations = profile_training_step(create_workload(rows[row_name], row_name, Path(directory)))
            cells = [row_name, *(f"{1000 * seconds:.1f}" for seconds in durations)]
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
