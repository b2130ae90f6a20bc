"""Tests --init_from."""

import shutil

import numpy as np
import pytest

import tf_ptb
from tests.support import ALL_FEATURES_CONFIG, generate_corpus_text, read_metrics, train_without_export, write_text
from tf_ptb import Config, UsageError
from tf_ptb.run_directory import RunDirectory, RunMetadata
from tf_ptb.training.fine_tuning import apply_fine_tuning_defaults
from tf_ptb.training.run_config import resolve_run


@pytest.fixture
def fine_tuning_corpus_path(tmp_path):
    return write_text(tmp_path / "fine_tuning.txt", generate_corpus_text(80, seed=3).replace("baker", "miller"))


def test_fine_tuning_starts_from_source_weights_and_vocabulary(run, model, fine_tuning_corpus_path, tmp_path):
    source_directory = shutil.copytree(run, tmp_path / "source")
    run_directory = tmp_path / "run"
    config = Config(
        data_path=fine_tuning_corpus_path,
        save_path=run_directory,
        init_from=source_directory,
        learning_rate=1e-6,
        max_steps=1,
    )
    train_without_export(config)
    fine_tuned_model = tf_ptb.load(run_directory)
    assert fine_tuned_model.vocabulary.tokens == model.vocabulary.tokens
    for actual, expected in zip(fine_tuned_model.network.get_parameters(), model.network.get_parameters(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)

    with pytest.raises(UsageError, match="--hidden_size=12"):
        train_without_export(config.replace(hidden_size=20, save_path=tmp_path / "larger"))
    with pytest.raises(UsageError, match="--init_from was"):
        train_without_export(config.replace(init_from=run))

    # Resuming does not read the source run.
    shutil.rmtree(source_directory)
    train_without_export(config.replace(max_steps=2))
    assert read_metrics(run_directory)[-1]["step"] == 2


def test_fine_tuning_reports_initial_perplexity_and_keeps_source_weights_if_they_are_best(
    run, model, fine_tuning_corpus_path, tmp_path, capsys
):
    run_directory = tmp_path / "run"
    config = Config(
        data_path=fine_tuning_corpus_path, save_path=run_directory, init_from=run, learning_rate=6, max_steps=3
    )
    results = train_without_export(config, quiet=False)
    assert f"Starting from valid perplexity {results.valid_perplexity:.2f}" in capsys.readouterr().err
    assert results.valid_perplexity < read_metrics(run_directory)[0]["valid_perplexity"]
    np.testing.assert_equal(tf_ptb.load(run_directory).network.get_parameters(), model.network.get_parameters())


def test_fine_tuning_rejects_mostly_out_of_vocabulary_corpus(run, tmp_path):
    corpus_path = write_text(tmp_path / "ru.txt", "он хороший врач\n" * 99)
    with pytest.raises(UsageError, match="unknown to .*Omit --init_from"):
        train_without_export(Config(data_path=corpus_path, init_from=run, save_path=tmp_path / "run"))


def test_fine_tuning_inherits_source_hyperparameters_unless_overridden(run, tmp_path):
    source_config = Config(model="test", **ALL_FEATURES_CONFIG, max_steps=7)
    RunDirectory(tmp_path).write_metadata(RunMetadata(source_config, checksums={}, overrides={}))
    shutil.copy(RunDirectory(run).vocab, tmp_path)

    def resolve_config(**overrides):
        config = resolve_run(Config(init_from=tmp_path, **overrides)).config
        assert (config.hidden_size, config.tie_weights, config.max_steps) == (16, True, None)
        return config

    inherited = resolve_config()
    assert (inherited.optimizer, inherited.schedule, inherited.keep_words) == ("muon", "linear", 0.9)
    assert inherited.learning_rate == source_config.learning_rate  # Until the corpus has been read.
    assert resolve_config(learning_rate=0.5).learning_rate == 0.5
    assert resolve_config(optimizer="sgd").learning_rate == 1
    from_preset = resolve_config(model="small")
    assert (from_preset.optimizer, from_preset.schedule, from_preset.keep_words) == ("sgd", "staircase", 1)


@pytest.mark.parametrize("preset", ["small", "quick"])
def test_fine_tuning_learning_rate_grows_with_domain_shift_up_to_the_inherited_one(preset):
    config = Config(model=preset)
    source_counts = 10**6 // np.arange(1, 1001)
    mixed_counts = source_counts + source_counts[::-1] // 2
    near, mixed, far = (
        apply_fine_tuning_defaults(config, counts, replica_count=1).learning_rate
        for counts in (source_counts, mixed_counts, source_counts[::-1])
    )
    assert 0 < near < config.learning_rate / 20 < mixed < far <= config.learning_rate
    assert apply_fine_tuning_defaults(config.replace(learning_rate=7), mixed_counts, 1).learning_rate == 7
