"""Tests of the run directory's format versions, and of corrupt or unrelated directories."""

import json
import math
import shutil
import zipfile
from unittest import mock

import pytest

import tf_ptb
from tests.support import (
    RAW_SENTENCES,
    ROOT,
    make_tiny_config,
    read_metrics,
    snapshot_directory,
    train_without_export,
    write_text,
)
from tf_ptb import UsageError
from tf_ptb.run_directory import RunDirectory
from tf_ptb.stored_formats import FORMAT_VERSION
from tf_ptb.text.tokenizers.pipeline import Pipeline
from tf_ptb.training.run_config import resolve_run


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_each_format_version_reproduces_stored_scores_and_resumes(tmp_path, version):
    fixture_directory = ROOT / f"tests/fixtures/format_{version}"
    run = shutil.copytree(fixture_directory / "run", tmp_path / "run")
    expected_log_probs = json.loads((fixture_directory / "scores.json").read_text(encoding="utf-8"))
    # The stored scores are of the text as it is written, without typographic folding.
    with mock.patch("tf_ptb.inference.context.build_folding", return_value=Pipeline()):
        scores = tf_ptb.load(run).score(expected_log_probs)
    actual_log_probs = {score.text: score.log_prob - score.spelling_log_prob for score in scores}
    assert actual_log_probs == pytest.approx(expected_log_probs, rel=1e-5)

    # The stored data_path is stale: the corpus was moved after training.
    metadata = json.loads((run / "config.json").read_text(encoding="utf-8"))
    metadata["settings"]["data_path"] = str(fixture_directory / "text.txt")
    write_text(run / "config.json", json.dumps(metadata))
    expected_perplexity = json.loads((run / "results.json").read_text())["test_perplexity"]
    evaluation = tf_ptb.load(run).evaluate()
    actual_perplexity = evaluation.perplexity
    if version < 4:  # These versions stored a perplexity that excludes spelling_log_prob.
        actual_perplexity *= math.exp(evaluation.spelling_log_prob / evaluation.tokens)
    assert actual_perplexity == pytest.approx(expected_perplexity, rel=1e-5)

    original_metrics = (run / "metrics.jsonl").read_text()
    train_without_export(tf_ptb.Config(save_path=run, total_epoch=3))
    assert (run / "metrics.jsonl").read_text().startswith(original_metrics)
    assert [metrics["epoch"] for metrics in read_metrics(run)] == [1, 2, 3]
    assert len(list(run.glob("tensorboard/events.*"))) == 1
    assert len(list(run.glob("tensorboard/train/events.*"))) == 2
    assert tf_ptb.load(run).evaluate().tokens == evaluation.tokens


def test_older_run_resumes_on_the_files_that_it_was_started_with(tmp_path):
    fixture_directory = ROOT / "tests/fixtures/format_5"
    run = shutil.copytree(fixture_directory / "run", tmp_path / "run")
    (tmp_path / "corpus").mkdir()
    # A new run would skip a file with this name.
    shutil.copy(fixture_directory / "text.txt", tmp_path / "corpus/secrets.env")
    train_without_export(tf_ptb.Config(save_path=run, data_path=tmp_path / "corpus", total_epoch=3))
    assert read_metrics(run)[-1]["epoch"] == 3


def test_legacy_character_run_preserves_tokenization_and_reports_out_of_vocabulary_space(tmp_path):
    run = shutil.copytree(ROOT / "tests/fixtures/format_3/run", tmp_path / "run")
    write_text(run / "config.json", (run / "config.json").read_text().replace('"prose"', '"chars"'))
    model = tf_ptb.load(run)
    assert model.tokenize("a\tb\u3000é") == ["a", "<sp>", "b", "<sp>", "é"]
    assert model.unknown_words("a ") == ["<sp>"]


def test_stored_config_ignores_later_changes_to_its_preset(tmp_path):
    fixture_run = ROOT / "tests/fixtures/format_2/run"
    run = shutil.copytree(fixture_run, tmp_path / "run")
    config_json = (fixture_run / "config.json").read_text()
    write_text(run / "config.json", config_json.replace('"model": "test"', '"model": "best"'))
    assert tf_ptb.Config(model="best").gate_outputs
    loaded_config = tf_ptb.load(run).config
    assert loaded_config == tf_ptb.load(fixture_run).config.replace(model="best")
    resumed_config = resolve_run(tf_ptb.Config(model="best", save_path=run)).config
    assert resumed_config == loaded_config.replace(save_path=run)


@pytest.mark.parametrize(
    ("file_name", "content", "expected_message"),
    [
        ("config.json", '{"format_version": 99}', "format version 99"),
        ("config.json", "[1", "config.json is corrupt"),
        ("vocab.txt", "a\nb\n", "vocab.txt is missing or corrupt"),
        ("vocab.txt", "<unk>\n<eos>\n", "does not match"),
        ("model.keras", "PK", "model.keras is corrupt"),
    ],
)
def test_load_rejects_corrupt_file_or_newer_format_version(run, tmp_path, file_name, content, expected_message):
    run_copy = shutil.copytree(run, tmp_path / "run")
    write_text(run_copy / file_name, content)
    with pytest.raises(UsageError, match=expected_message):
        tf_ptb.load(run_copy)


def test_load_ignores_layer_config_in_keras_file(run, model, tmp_path):
    run_copy = shutil.copytree(run, tmp_path / "run")
    with zipfile.ZipFile(run / "model.keras") as original, zipfile.ZipFile(run_copy / "model.keras", "w") as modified:
        for name in original.namelist():
            modified.writestr(name, '{"class_name": "Lambda"}' if name == "config.json" else original.read(name))
    assert tf_ptb.load(run_copy).score(RAW_SENTENCES) == model.score(RAW_SENTENCES)


def test_resuming_untrusted_run_does_not_delete_external_files_it_references(run, model, tmp_path):
    run_copy = shutil.copytree(run, tmp_path / "run")
    external_file = write_text(tmp_path / "external.index", "user data")
    checkpoint_state = (run_copy / "tensorboard/checkpoint").read_text()
    write_text(run_copy / "tensorboard/checkpoint", checkpoint_state.replace("embedding-0", str(tmp_path / "external")))
    train_without_export(tf_ptb.Config(save_path=run_copy))
    assert external_file.read_text() == "user data"


@pytest.mark.parametrize("file_name", ["thesis.tex", "config.json"])
def test_fit_and_export_reject_directory_with_unrelated_files(corpus_path, model, tmp_path, file_name):
    write_text(tmp_path / file_name, "{}")
    with pytest.raises(UsageError, match="other files|not written by tf_ptb"):
        tf_ptb.fit(make_tiny_config(corpus_path, tmp_path))
    with pytest.raises(UsageError, match="other files"):
        model.export(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [file_name]
    assert snapshot_directory(tmp_path) == {tmp_path / file_name: b"{}"}


def test_fit_rejects_save_path_with_glob_metacharacter_before_training(corpus_path, tmp_path):
    with pytest.raises(UsageError, match="cannot load"):
        tf_ptb.fit(make_tiny_config(corpus_path, tmp_path / "lr[0.5]"))
    assert not list(tmp_path.iterdir())


def test_fit_rejects_locked_run_directory(corpus_path, tmp_path):
    with RunDirectory(tmp_path).acquire_lock(), pytest.raises(UsageError, match="another trainer"):
        tf_ptb.fit(make_tiny_config(corpus_path, tmp_path))


def test_create_unique_returns_distinct_run_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = {RunDirectory.create_unique("small").path for _ in range(3)}
    assert len(paths) == 3
    assert {path.parent.name for path in paths} == {"runs"}
