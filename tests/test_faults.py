"""Tests of the commands under real OS faults: file size limits, read-only directories, and memory and CPU limits."""

import os
import shutil
import subprocess

import pytest

from tests.processes import ForkedProcess
from tests.support import (
    RAW_SENTENCES,
    ROOT,
    build_command_line,
    build_train_command_line,
    make_tiny_config,
    snapshot_directory,
    train_without_export,
    write_text,
)

# Root bypasses file permissions unless it drops the CAP_DAC_OVERRIDE capability.
UNPRIVILEGED_PREFIX = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []


def capture_usage_error(command_line, **resource_limits):
    """Runs a command under `resource_limits`, asserts that it exits with a usage error, and returns the message."""
    with ForkedProcess(command_line, **resource_limits) as process:
        assert process.wait(timeout=120) == 2, process.stderr
        assert "Traceback" not in process.stderr
        return process.stderr.splitlines()[-1]


def snapshot_run_without_tensorboard(run):
    return {path: content for path, content in snapshot_directory(run).items() if "tensorboard" not in path.parts}


@pytest.fixture
def run_copy(run, tmp_path):
    return shutil.copytree(run, tmp_path / "run")


def test_full_disk_preserves_run_files_and_training_resumes(run_copy, model):
    config = model.config.replace(save_path=run_copy, total_epoch=5)
    original_files = snapshot_run_without_tensorboard(run_copy)
    assert "free space" in capture_usage_error(build_train_command_line(config), fsize=20_000)
    assert "free space" in capture_usage_error(build_command_line("export", run_copy), fsize=20_000)
    del original_files[run_copy / "config.json"]
    assert original_files.items() <= snapshot_run_without_tensorboard(run_copy).items()
    train_without_export(config)
    assert len((run_copy / "metrics.jsonl").read_text().splitlines()) == 5


def test_read_only_run_allows_score_but_rejects_train_and_export(run_copy, model):
    for path in [run_copy, *run_copy.rglob("*")]:
        path.chmod(0o555)
    original_files = snapshot_directory(run_copy)
    for command_line in (
        build_train_command_line(model.config.replace(save_path=run_copy, total_epoch=5)),
        build_command_line("export", run_copy),
    ):
        result = subprocess.run(UNPRIVILEGED_PREFIX + command_line, cwd=ROOT, capture_output=True, text=True)
        assert result.returncode == 2
        assert "permissions" in result.stderr.splitlines()[-1]
    score_command_line = UNPRIVILEGED_PREFIX + build_command_line("score", run_copy)
    result = subprocess.run(score_command_line, cwd=ROOT, input=RAW_SENTENCES[0], capture_output=True, text=True)
    assert "log_prob" in result.stdout
    assert snapshot_directory(run_copy) == original_files


def test_oversized_inputs_are_rejected_within_memory_and_cpu_limits(corpus_path, run_copy, tmp_path):
    resource_limits = {"data": 3 * 2**30, "cpu": 30}  # In bytes and seconds.
    long_line_path = tmp_path / "line.txt"
    with long_line_path.open("w") as file:
        file.writelines("word " * 1_000_000 for _ in range(21))
    oversized_config = make_tiny_config(corpus_path, tmp_path / "new", hidden_size=16_384, num_layers=32)
    command_lines_by_message = {
        "--vocab_size": build_command_line("train", "--vocab_size=1000001"),
        "--beam_size": build_command_line("generate", run_copy, "--beam_size=4097"),
        "--prompt": build_command_line("predict", run_copy, "--prompt=" + "a " * 50_001),
        "a line of over": build_command_line("train", f"--data_path={long_line_path}"),
        "GB of memory": build_train_command_line(oversized_config),
    }
    for expected_message, command_line in command_lines_by_message.items():
        assert expected_message in capture_usage_error(command_line, **resource_limits)

    config_json = (run_copy / "config.json").read_text()
    oversized_config_json = config_json.replace(" 12,", " 16384,").replace('"num_layers": 2', '"num_layers": 32')
    write_text(run_copy / "config.json", oversized_config_json)
    assert "GB of memory" in capture_usage_error(build_command_line("predict", run_copy), **resource_limits)
