"""Kills training at random times, resumes it, and checks that each run ends identical to an uninterrupted run.

python -m tests.benchmarks.soak [--kills=50]
"""

import argparse
import collections
import json
import random
import signal
import time

import numpy as np
import pytest
import tensorflow as tf

import tf_ptb
from tests.processes import ForkedProcess
from tests.support import (
    ALL_FEATURES_CONFIG,
    RAW_SENTENCES,
    build_train_command_line,
    generate_corpus_text,
    make_tiny_config,
    read_last_checkpoint,
    use_temporary_cache,
    write_text,
)

_DETERMINISTIC_METRICS = ("epoch", "step", "learning_rate", "train_perplexity", "valid_perplexity")


def _read_deterministic_metrics(run_directory):
    epochs = map(json.loads, (run_directory / "metrics.jsonl").read_text().splitlines())
    return [epoch[name] for epoch in epochs for name in _DETERMINISTIC_METRICS]


def assert_same_run(actual_directory, expected_directory):
    """Asserts that two runs have equal checkpoints and metrics, and that the first logged no summary twice."""
    np.testing.assert_equal(read_last_checkpoint(actual_directory), read_last_checkpoint(expected_directory))
    expected_metrics = _read_deterministic_metrics(expected_directory)
    assert _read_deterministic_metrics(actual_directory) == pytest.approx(expected_metrics, rel=1e-12)
    summary_counts = collections.Counter()
    for path in (actual_directory / "tensorboard").rglob("events.*"):
        for record in tf.data.TFRecordDataset(str(path)):
            event = tf.compat.v1.Event.FromString(record.numpy())
            summary_counts.update((path.parent, value.tag, event.step) for value in event.summary.value)
    assert set(summary_counts.values()) == {1}


def train_in_subprocess(config, timeout=None):
    """Trains, and kills the process `timeout` seconds after it prints the run's header.

    Returns whether it was killed, the seconds since the header, and the last line of its stderr.
    """
    with ForkedProcess(build_train_command_line(config)) as process:
        process.wait_until(lambda: "corpus" in process.stderr)
        start_time = time.monotonic()
        if process.wait(timeout) is None:
            process.send_signal(signal.SIGKILL)
        exit_code = process.wait()
        stderr = process.stderr
    assert exit_code in (0, -signal.SIGKILL), stderr
    assert "corrupt" not in stderr
    return exit_code != 0, time.monotonic() - start_time, stderr.splitlines()[-1]


def run_soak_test(config, directory, kill_count, seed):
    """Trains and verifies runs until `kill_count` processes have been killed. Returns the counts of runs and kills."""
    rng = random.Random(seed)
    counts = collections.Counter()
    uninterrupted_directory = directory / "uninterrupted"
    _, uninterrupted_seconds, _ = train_in_subprocess(config.replace(save_path=uninterrupted_directory))
    expected_scores = tf_ptb.load(uninterrupted_directory).score(RAW_SENTENCES)
    while counts["kills"] < kill_count:
        run_directory = directory / f"run-{counts['runs']}"
        was_killed = True
        while was_killed:
            timeout = rng.uniform(0, uninterrupted_seconds) if counts["kills"] < kill_count else None
            was_killed, _, last_line = train_in_subprocess(config.replace(save_path=run_directory), timeout)
            counts["kills"] += int(was_killed)
            counts[f"kills after a line starting {last_line.split()[0]!r}"] += int(was_killed)
        assert_same_run(run_directory, uninterrupted_directory)
        assert tf_ptb.load(run_directory).score(RAW_SENTENCES) == expected_scores
        assert (run_directory / "saved_model/saved_model.pb").is_file()
        counts["runs"] += 1
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    variants = {"sgd": {"keep_prob": 0.7}, "muon": ALL_FEATURES_CONFIG}
    for name, overrides in variants.items():
        with use_temporary_cache() as directory:
            corpus_path = write_text(directory / "corpus.txt", generate_corpus_text(1000))
            config = make_tiny_config(corpus_path, None, **overrides, total_epoch=8, checkpoint_seconds=0)
            counts = run_soak_test(config, directory, options.kills // len(variants), options.seed)
            print(name, dict(counts), flush=True)


if __name__ == "__main__":
    main()
