"""Tests the corpus defaults of a new run, and the warnings and errors about its flags."""

from types import SimpleNamespace

import pytest

from tests.support import generate_corpus_text, train_without_export, write_text
from tf_ptb import Config, UsageError
from tf_ptb.training.reporting.config_warnings import find_ignored_flags, get_config_warnings
from tf_ptb.training.run_config import apply_corpus_defaults, check_optimizer_flags


def make_stub_corpus(tokenizer_name, has_too_few_unknowns):
    return SimpleNamespace(
        tokenizer=SimpleNamespace(name=tokenizer_name),
        is_shuffled=False,
        has_too_few_unknowns=lambda: has_too_few_unknowns,
    )


def test_quick_preset_trains_on_1500_tokens_and_resumes_with_only_save_path(tmp_path):
    corpus_path = write_text(tmp_path / "corpus.txt", generate_corpus_text(180))
    run_directory = tmp_path / "run"
    initial_results = train_without_export(
        Config(model="quick", hidden_size=16, data_path=corpus_path, save_path=run_directory, max_steps=9)
    )
    resumed_results = train_without_export(Config(save_path=run_directory, max_steps=30))
    assert resumed_results.valid_perplexity < initial_results.valid_perplexity


@pytest.mark.parametrize(
    ("overrides", "expected_warnings"),
    [
        ({"beta_1": 0.9}, ["--beta_1 has no effect with --optimizer=sgd."]),
        ({"model": "quick", "lr_decay": 0.5}, ["--lr_decay has no effect with --schedule=linear."]),
        ({"lock_dropout": True}, ["--lock_dropout has no effect with --keep_prob=1."]),
        ({"model": "quick", "beta_1": 0.5}, []),
    ],
)
def test_find_ignored_flags_names_flag_and_cause(overrides, expected_warnings):
    assert find_ignored_flags(Config(**overrides), is_presplit=False) == expected_warnings


def test_corpus_defaults_leave_ptb_config_unchanged():
    config = Config(tokenizer="ptb")
    corpus = make_stub_corpus("ptb", has_too_few_unknowns=False)
    assert apply_corpus_defaults(config, corpus, replica_count=1) == config


def test_corpus_defaults_enable_hide_rare_words_unless_overridden():
    config = Config(tokenizer="prose")
    corpus = make_stub_corpus("prose", has_too_few_unknowns=True)
    assert apply_corpus_defaults(config, corpus, replica_count=1).hide_rare_words
    assert not apply_corpus_defaults(config.replace(hide_rare_words=False), corpus, replica_count=1).hide_rare_words


def test_weight_decay_is_rejected_with_sgd():
    with pytest.raises(UsageError, match="--weight_decay="):
        check_optimizer_flags(Config(weight_decay=0.1))


@pytest.mark.parametrize(
    ("overrides", "expects_hint"),
    [({}, True), ({"model": "small"}, False), ({"minutes": 1}, False), ({"data_path": None}, False)],
)
def test_warnings_suggest_minutes_only_for_custom_corpus_with_default_preset(overrides, expects_hint):
    config = Config(**{"data_path": "corpus.txt"} | overrides)
    warnings = get_config_warnings(config, vocab_size=300)
    assert any("--minutes" in warning for warning in warnings) == expects_hint
