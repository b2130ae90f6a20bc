"""Measures the throughput of tf_ptb and its peers in alternating rounds, each in a separate process.

python -m tests.benchmarks.compare [ROW...]
"""

import argparse
import contextlib
import fnmatch
import importlib
import multiprocessing
import re
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tests.benchmarks.rows import build_rows
from tf_ptb.utils.tensorflow_setup import import_tensorflow

# A backend is a module of this package that defines `create_candidates`.
_TF_PTB_BACKEND = "ours"
_TENSORFLOW_BACKENDS = (_TF_PTB_BACKEND, "keras_peer")
_WARM_UP_CALLS = {"train": 2}
# A worker process's candidates by name. Each is a function that runs the task once and returns its word count.
_candidates = {}


def _call_backend(backend, function_name, *arguments):
    if backend in _TENSORFLOW_BACKENDS:
        import_tensorflow()
    module = importlib.import_module(f"tests.benchmarks.{backend}")
    return getattr(module, function_name)(*arguments)


def _prepare_candidates(backend, workload, *arguments):
    """Creates and warms up the candidates of `backend` in this worker process, and returns their names."""
    _candidates.update(_call_backend(backend, "create_candidates", workload, *arguments))
    for candidate in _candidates.values():
        for _ in range(_WARM_UP_CALLS.get(workload.task, 1)):
            candidate()
    return list(_candidates)


def _measure_words_per_second(candidate_name, min_seconds):
    word_count = 0
    start_time = time.perf_counter()
    while time.perf_counter() - start_time < min_seconds:
        word_count += _candidates[candidate_name]()
    return word_count / (time.perf_counter() - start_time)


def get_peak_memory_gigabytes():
    """Returns this process's peak resident memory on Linux. Unlike getrusage, it excludes the parent process."""
    match = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(match[1]) * 1024 / 1e9


def measure_row(row_name, row, peers, directory, round_count, min_seconds):
    """Benchmarks tf_ptb and `peers` on `row`.

    Returns each backend's words/s per round, each backend's peak memory, and the words/s at peak matmul throughput.
    """
    with contextlib.ExitStack() as stack:
        spawn_context = multiprocessing.get_context("spawn")
        backends = [_TF_PTB_BACKEND, *peers]
        workers = {backend: stack.enter_context(ProcessPoolExecutor(1, spawn_context)) for backend in backends}

        def run_in_worker(backend, function, *arguments):
            return workers[backend].submit(function, *arguments).result()

        def call_tf_ptb_backend(function_name, *arguments):
            return run_in_worker(_TF_PTB_BACKEND, _call_backend, _TF_PTB_BACKEND, function_name, *arguments)

        def select_fastest_candidate(backend, names):
            if len(names) == 1:
                return names[0]
            speeds = {
                name: round(run_in_worker(backend, _measure_words_per_second, name, min_seconds)) for name in names
            }
            print(f"{row_name}, {backend}: {speeds}", file=sys.stderr)
            return max(speeds, key=speeds.get)

        workload = call_tf_ptb_backend("create_workload", row, row_name, directory)
        futures = {}
        for backend, worker in workers.items():
            extra_arguments = [row.use_saved_model] if backend == _TF_PTB_BACKEND else []
            futures[backend] = worker.submit(_prepare_candidates, backend, workload, *extra_arguments)
        # Wait for every warm-up before timing anything, because the workers compete for the same cores.
        candidate_names = {backend: future.result() for backend, future in futures.items()}
        fastest = {backend: select_fastest_candidate(backend, names) for backend, names in candidate_names.items()}

        speeds = {backend: [] for backend in workers}
        for _ in range(round_count):
            for backend in workers:
                speeds[backend].append(run_in_worker(backend, _measure_words_per_second, fastest[backend], min_seconds))
        peak_memory = {backend: run_in_worker(backend, get_peak_memory_gigabytes) for backend in workers}
        peak_speed = call_tf_ptb_backend("measure_peak_matmul_flops", workload) / workload.flops_per_word
        return speeds, peak_memory, peak_speed


def _get_default_peers(row_name, row):
    if row.task != "train":
        return ["pytorch", "onnx"]
    if row_name == "small":
        return ["pytorch", "keras"]
    return ["pytorch"]


def _is_row_selected(row_name, patterns):
    if not patterns:
        return row_name != "smoke"
    return any(fnmatch.fnmatch(row_name, pattern) for pattern in patterns)


def _format_speeds(speeds):
    """Formats the median of `speeds`, and half of their range as a percentage of it."""
    median = statistics.median(speeds)
    return f"{median:,.0f} ±{(max(speeds) - min(speeds)) / 2 / median:.0%}"


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help="row names, or patterns such as 'shape*'; default: all")
    parser.add_argument(
        "--peers", nargs="*", choices=["pytorch", "onnx", "int8", "keras"], help="default: depends on the row's task"
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.0, help="minimum duration of each measurement")
    parser.add_argument("--seed", type=int, default=0, help="seed for the random model shapes")
    options = parser.parse_args(argv)
    print("| row | peer | tf_ptb words/s | peer words/s | ratio | of peak matmul throughput | peak GB: tf_ptb, peer |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as directory:
        for row_name, row in build_rows(options.seed).items():
            if not _is_row_selected(row_name, options.rows):
                continue
            peers = [f"{peer}_peer" for peer in options.peers or _get_default_peers(row_name, row)]
            speeds, peak_memory, peak_speed = measure_row(
                row_name, row, peers, Path(directory), options.rounds, options.seconds
            )
            tf_ptb_speed = statistics.median(speeds[_TF_PTB_BACKEND])
            for peer in peers:
                cells = [
                    row_name,
                    peer.removesuffix("_peer"),
                    _format_speeds(speeds[_TF_PTB_BACKEND]),
                    _format_speeds(speeds[peer]),
                    f"{tf_ptb_speed / statistics.median(speeds[peer]):.2f}×",
                    f"{tf_ptb_speed / peak_speed:.0%}",
                    f"{peak_memory[_TF_PTB_BACKEND]:.1f}, {peak_memory[peer]:.1f}",
                ]
                print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
