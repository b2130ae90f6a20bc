"""Tests of multi-device and multi-worker training, on the CPU over loopback, compared with a single process."""

import contextlib
import json
import signal
import socket
import string

import numpy as np
import psutil
import pytest
import tensorflow as tf

import tf_ptb
from tests.processes import ForkedProcess
from tests.reference_model import compute_relative_error
from tests.support import (
    ALL_FEATURES_CONFIG,
    RAW_SENTENCES,
    build_train_command_line,
    configure_two_devices,
    make_tiny_config,
    read_last_checkpoint,
    read_metrics,
    skip_export,
    train_without_export,
)
from tf_ptb import Config, UsageError
from tf_ptb.training.loop import TrainingLoop

# Config overrides under which every step's gradients are clipped.
CLIPPING_CONFIG = {
    "precision": "float32",
    "max_grad_norm": 0.2,
    "keep_prob": 0.8,
    "total_epoch": 2,
    "checkpoint_seconds": 0,
}


def assert_runs_close(actual_run, expected_run, tolerance):
    """Asserts that the checkpoints' relative error is below `tolerance`, and that the SavedModel's scores match."""
    actual_arrays = read_last_checkpoint(actual_run)
    expected_arrays = read_last_checkpoint(expected_run)
    assert actual_arrays.keys() == expected_arrays.keys()
    for name, expected_array in expected_arrays.items():
        assert compute_relative_error(actual_arrays[name], expected_array) < tolerance, name
    saved_model = tf.saved_model.load(str(actual_run / "saved_model"))
    outputs = saved_model.signatures["serving_default"](text=tf.constant(RAW_SENTENCES))
    expected_log_probs = [score.log_prob for score in tf_ptb.load(expected_run).score(RAW_SENTENCES)]
    np.testing.assert_allclose(outputs["log_prob"], expected_log_probs, rtol=1e-4)


def assert_workers_succeed(workers):
    """Waits for both workers, and asserts that they exit with code 0 and print the same results."""
    assert [worker.wait() for worker in workers] == [0, 0], [worker.stderr for worker in workers]
    assert workers[0].stdout == workers[1].stdout


@contextlib.contextmanager
def reserve_worker_addresses():
    """Yields two loopback addresses, whose ports stay bound until the context exits."""
    with socket.socket() as chief_socket, socket.socket() as worker_socket:
        addresses = []
        for reserved_socket in (chief_socket, worker_socket):
            reserved_socket.bind(("127.0.0.1", 0))
            host, port = reserved_socket.getsockname()
            addresses.append(f"{host}:{port}")
        yield addresses


@pytest.fixture
def start_workers():
    """A function that starts one process of a two-worker cluster per config, the chief first."""
    with contextlib.ExitStack() as exit_stack:

        def start_processes(*configs, initializer=None):
            with reserve_worker_addresses() as addresses:
                cluster = {"worker": addresses}
            workers = []
            for index, config in enumerate(configs):
                tf_config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
                process = ForkedProcess(build_train_command_line(config), {"TF_CONFIG": tf_config}, initializer)
                workers.append(exit_stack.enter_context(process))
            return workers

        yield start_processes


@pytest.fixture(scope="module")
def single_process_run(corpus_path, tmp_path_factory):
    """The directory of a reference run, which is verified to listen on no port and to clip at every step."""
    run_directory = tmp_path_factory.mktemp("single_process")
    gradient_norms = []
    original_run_steps = TrainingLoop.run_steps

    def run_steps_and_record_norms(self, *arguments, **options):
        connections = psutil.Process().net_connections()
        assert not [connection for connection in connections if connection.status == psutil.CONN_LISTEN]
        step_metrics = original_run_steps(self, *arguments, **options)
        gradient_norms.extend(step_metrics.gradient_norms)
        return step_metrics

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TrainingLoop, "run_steps", run_steps_and_record_norms)
        train_without_export(make_tiny_config(corpus_path, run_directory, **CLIPPING_CONFIG))
    assert min(gradient_norms) > CLIPPING_CONFIG["max_grad_norm"]
    return run_directory


@pytest.mark.parametrize(
    "overrides", [{"max_steps": 60}, ALL_FEATURES_CONFIG | {"max_steps": 10}], ids=["sgd", "all_features"]
)
def test_two_device_run_matches_single_device_run(corpus_path, tmp_path, overrides):
    two_device_run = tmp_path / "two_devices"
    single_device_run = tmp_path / "single_device"
    config = make_tiny_config(corpus_path, two_device_run, **CLIPPING_CONFIG | overrides)
    with ForkedProcess(build_train_command_line(config), initializer=configure_two_devices) as process:
        assert process.wait() == 0, process.stderr
        assert "on 2 replicas" in process.stderr
    expected_results = train_without_export(config.replace(save_path=single_device_run))
    assert_runs_close(two_device_run, single_device_run, tolerance=1e-5)
    assert tf_ptb.load(two_device_run).perplexity() == pytest.approx(expected_results.test_perplexity, rel=1e-5)


def test_rescaled_preset_resumes_with_different_device_count(corpus_path, tmp_path):
    train_without_export(make_tiny_config(corpus_path, tmp_path, max_steps=2, tuned_for_tokens=10_000))
    command_line = build_train_command_line(Config(save_path=tmp_path, max_steps=4))
    with ForkedProcess(command_line, initializer=configure_two_devices) as process:
        process.wait_until(lambda: any(metrics["step"] == 4 for metrics in read_metrics(tmp_path)))
        assert "on 2 replicas" in process.stderr


def test_two_worker_run_matches_single_process_run_and_resumes_exactly_after_kill(
    corpus_path, tmp_path, single_process_run, start_workers
):
    uninterrupted_run = tmp_path / "uninterrupted"
    killed_run = tmp_path / "killed"
    worker_save_path = tmp_path / "unused"  # Only the chief writes a run directory.
    worker_config = make_tiny_config(corpus_path, worker_save_path, **CLIPPING_CONFIG)

    assert_workers_succeed(start_workers(worker_config.replace(save_path=uninterrupted_run), worker_config))
    assert_runs_close(uninterrupted_run, single_process_run, tolerance=1e-5)

    chief, worker = start_workers(worker_config.replace(save_path=killed_run), worker_config)
    chief.wait_until(lambda: any(killed_run.glob("checkpoints/*.npz")))
    worker.send_signal(signal.SIGTERM)
    assert worker.wait(timeout=10) == -signal.SIGTERM
    assert chief.wait(timeout=60) == 1
    assert "Traceback" not in chief.stderr
    assert "error: Another worker stopped" in chief.stderr

    chief, worker = start_workers(
        Config(save_path=killed_run), Config(save_path=worker_save_path), initializer=skip_export
    )
    assert_workers_succeed([chief, worker])
    assert "Resuming at step" in chief.stderr
    np.testing.assert_equal(read_last_checkpoint(killed_run), read_last_checkpoint(uninterrupted_run))
    assert not worker_save_path.exists()


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM])
def test_chief_exits_on_signal_while_waiting_for_worker(corpus_path, tmp_path, start_workers, stop_signal):
    (chief,) = start_workers(make_tiny_config(corpus_path, tmp_path))
    chief.wait_until(lambda: "Waiting for all" in chief.stderr)
    assert chief.wait(timeout=1) is None
    chief.send_signal(stop_signal)
    assert chief.wait(timeout=10) == -stop_signal


def test_workers_reject_mismatched_flags(corpus_path, tmp_path, start_workers):
    configs = [make_tiny_config(corpus_path, tmp_path, seed=seed) for seed in (1, 2)]
    for worker in start_workers(*configs):
        assert worker.wait() == 2
        assert "The workers differ in --seed." in worker.stderr


@pytest.mark.parametrize(
    "tf_config_template",
    [
        "{",
        '{"cluster": ["$chief"]}',
        '{"cluster": {"worker": ["$chief", "$worker"]}, "task": {"type": "worker", "index": 2}}',
    ],
    ids=["malformed_json", "cluster_is_list", "index_out_of_range"],
)
def test_fit_rejects_invalid_tf_config(corpus_path, tmp_path, monkeypatch, tf_config_template):
    with reserve_worker_addresses() as (chief_address, worker_address):
        tf_config = string.Template(tf_config_template).substitute(chief=chief_address, worker=worker_address)
        monkeypatch.setenv("TF_CONFIG", tf_config)
        with pytest.raises(UsageError, match="TF_CONFIG is invalid"):
            tf_ptb.fit(make_tiny_config(corpus_path, tmp_path))
