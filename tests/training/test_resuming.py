"""Tests of resuming a run after signals, kills and I/O errors, compared with an uninterrupted run."""

import json
import shutil
import signal

import numpy as np
import pytest

from tests.benchmarks.soak import assert_same_run, run_soak_test
from tests.processes import ForkedProcess
from tests.support import (
    ALL_FEATURES_CONFIG,
    build_command_line,
    build_train_command_line,
    generate_corpus_text,
    make_tiny_config,
    read_metrics,
    snapshot_directory,
    train_without_export,
    write_text,
)
from tf_ptb import Config, Interrupted, UsageError
from tf_ptb.training import trainer
from tf_ptb.training.loop import TrainingLoop

SIGNAL_EXIT_CODE_BASE = 128


def make_six_epoch_config(corpus_path, save_path):
    return make_tiny_config(
        corpus_path, save_path, keep_prob=0.7, total_epoch=6, max_epoch=2, lr_decay=0.8, checkpoint_seconds=0
    )


def list_checkpoints(run_directory):
    return set(run_directory.glob("checkpoints/*.npz"))


@pytest.fixture(scope="module")
def uninterrupted_run(corpus_path, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("uninterrupted")
    train_without_export(make_six_epoch_config(corpus_path, run_directory))
    return run_directory


def test_resume_from_save_path_after_each_signal_matches_uninterrupted_run(corpus_path, tmp_path, uninterrupted_run):
    command_line = build_train_command_line(make_six_epoch_config(corpus_path, tmp_path))
    for stop_signal in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL):
        old_checkpoints = list_checkpoints(tmp_path)
        with ForkedProcess(command_line) as process:
            process.wait_until(lambda old_checkpoints=old_checkpoints: list_checkpoints(tmp_path) - old_checkpoints)
            process.send_signal(stop_signal)
            exit_code = process.wait()
            stderr = process.stderr
        if stop_signal != signal.SIGKILL:
            assert exit_code == SIGNAL_EXIT_CODE_BASE + stop_signal
            assert f"is saved. To resume:\n  python -m tf_ptb.train --save_path={tmp_path}\n" in stderr
        assert not (tmp_path / "results.json").exists()
        command_line = build_command_line("train", f"--save_path={tmp_path}")
    train_without_export(Config(save_path=tmp_path))
    assert_same_run(tmp_path, uninterrupted_run)
    assert not list(tmp_path.rglob(".tf_ptb-*"))


def test_interrupt_during_compilation_reports_no_saved_step_and_stores_overrides(corpus_path, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Interrupted, match="SIGINT before the first step"):
        patch.setattr(TrainingLoop, "warm_up", lambda *_: signal.raise_signal(signal.SIGINT))
        train_without_export(make_tiny_config(corpus_path, tmp_path, max_steps=2))
    # There is no checkpoint yet, so even the architecture may change.
    train_without_export(Config(save_path=tmp_path, hidden_size=5))
    settings = json.loads((tmp_path / "config.json").read_text())["settings"]
    assert settings["hidden_size"] == 5
    assert settings["num_steps"] == 6
    assert settings["data_path"] == str(corpus_path)


def test_resume_preserves_and_ignores_user_files_in_run_directory(uninterrupted_run, tmp_path, capsys):
    run_copy = shutil.copytree(uninterrupted_run, tmp_path / "run")
    user_paths = [
        run_copy / "tensorboard/user/events.out.tfevents.1.a",
        run_copy / "tensorboard/train/events.out.tfevents.1.a",
        run_copy / "tensorboard/events.out.tfevents.1.a",
        run_copy / "checkpoints/step-8-backup.npz",
    ]
    for path in user_paths:
        path.parent.mkdir(exist_ok=True)
        shutil.copy(min(uninterrupted_run.glob("checkpoints/*")), path)
    user_files = {path: path.read_bytes() for path in user_paths}
    train_without_export(Config(save_path=run_copy, total_epoch=8), quiet=False)
    last_step = read_metrics(uninterrupted_run)[-1]["step"]
    assert f"Resuming at step {last_step:,} " in capsys.readouterr().err
    assert user_files.items() <= snapshot_directory(run_copy).items()


def test_muon_run_killed_at_random_times_matches_uninterrupted_run(corpus_path, tmp_path):
    config = make_tiny_config(corpus_path, None, **ALL_FEATURES_CONFIG, total_epoch=2, checkpoint_seconds=0)
    assert run_soak_test(config, tmp_path, kill_count=3, seed=0)["kills"] == 3


def test_resume_after_max_steps_full_disk_and_truncated_checkpoint_matches_uninterrupted_run(
    corpus_path, tmp_path, uninterrupted_run, monkeypatch, capsys
):
    config = make_six_epoch_config(corpus_path, tmp_path)
    steps_per_epoch = read_metrics(uninterrupted_run)[0]["step"]
    # Stop in the middle of an epoch, after the learning rate has started to decay.
    train_without_export(config.replace(max_steps=4 * steps_per_epoch + 17))

    def simulate_full_disk(path, **arrays):
        path.write_bytes(b"PK")  # The start of a ZIP header.
        raise OSError("No space left on device")

    original_checkpoints = snapshot_directory(tmp_path / "checkpoints")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(np, "savez", simulate_full_disk)
        train_without_export(config.replace(max_steps=None))
    assert snapshot_directory(tmp_path / "checkpoints") == original_checkpoints

    newest_checkpoint = max(original_checkpoints)
    newest_checkpoint.write_bytes(original_checkpoints[newest_checkpoint][:-100])
    # The result must not depend on the number of steps per execution.
    monkeypatch.setattr(trainer, "_SECONDS_PER_EXECUTION", 0.01)
    train_without_export(config.replace(max_steps=None), quiet=False)
    assert f"{newest_checkpoint.name} is corrupt" in capsys.readouterr().err
    assert_same_run(tmp_path, uninterrupted_run)


def test_resume_rejects_conflicting_config_or_missing_checkpoints(corpus_path, tmp_path, uninterrupted_run):
    run_copy = shutil.copytree(uninterrupted_run, tmp_path / "run")
    config = make_six_epoch_config(corpus_path, run_copy)
    original_files = snapshot_directory(run_copy)
    other_corpus_path = write_text(tmp_path / "other.txt", generate_corpus_text(seed=1))
    overrides_by_message = {
        "--hidden_size was 12, not 13": {"hidden_size": 13},
        "--vocab_size was 10000, not 9": {"vocab_size": 9},
        "corpus or its vocabulary differs": {"data_path": other_corpus_path},
        "--model was test, not small": {"model": "small"},
        "already at step": {"total_epoch": 2},
    }
    for expected_message, overrides in overrides_by_message.items():
        with pytest.raises(UsageError, match=expected_message):
            train_without_export(config.replace(**overrides))
    assert snapshot_directory(run_copy) == original_files

    shutil.rmtree(run_copy / "checkpoints")
    (run_copy / "results.json").unlink()
    with pytest.raises(UsageError, match="no checkpoint to resume from"):
        train_without_export(config)
