"""Tests what training reports about its corpus, and how it writes to terminals and notebooks."""

import io
import math
import random
import string
import sys
from unittest import mock

import pytest

import tf_ptb
from tests.support import generate_corpus_text, make_tiny_config, train_without_export, write_text
from tf_ptb import Config
from tf_ptb.cli import runner
from tf_ptb.text.corpus import load_corpus
from tf_ptb.training.reporting.console import ConsoleReporter


def generate_names(count):
    rng = random.Random(0)
    return ["".join(rng.choices(string.ascii_lowercase, k=rng.randrange(4, 9))) for _ in range(count)]


def test_header_names_files_read_and_skipped_and_shows_first_line(tmp_path, capsys):
    corpus_directory = tmp_path / "corpus"
    corpus_directory.mkdir()
    write_text(corpus_directory / "a.txt", "Chapter \x1b[31mone\n" + generate_corpus_text())
    write_text(corpus_directory / "id_rsa", "secret")
    config = make_tiny_config(corpus_directory, tmp_path / "run", tokenizer="subword", max_steps=1)
    train_without_export(config, quiet=False)
    stderr = capsys.readouterr().err
    for expected in ("1 read: a.txt", "id_rsa (may contain secrets)", r"Chapter \x1b[31mone", "tokens/s"):
        assert expected in stderr


def test_sorted_list_is_shuffled_and_its_test_metric_is_what_score_gives(tmp_path, capsys):
    corpus_path = write_text(tmp_path / "names.txt", "\n".join(sorted(generate_names(1000))))
    config = make_tiny_config(corpus_path, tmp_path / "run", tokenizer="subword")
    results = train_without_export(config, quiet=False)
    stderr = capsys.readouterr().err
    assert "are sorted, so they are shuffled" in stderr
    assert "characters only" in stderr

    model = tf_ptb.load(tmp_path / "run")
    test_ids = load_corpus(model.config, model.vocabulary).ids["test"]
    test_lines = model.detokenize(model.vocabulary.ids_to_tokens(test_ids.tolist())).split()
    log_probs = [log_prob for score in model.score(test_lines, per_token=True) for _, log_prob in score.token_log_probs]
    expected_perplexity = math.exp(-sum(log_probs[1:]) / len(log_probs[1:]))
    assert results.test_perplexity == pytest.approx(expected_perplexity, rel=1e-4)
    assert model.evaluate().perplexity == pytest.approx(expected_perplexity, rel=1e-4)
    assert not load_corpus(config.replace(shuffle_lines=False)).is_shuffled


def test_characters_that_sentencepiece_reserves_are_tokenized(tmp_path):
    corpus_path = write_text(tmp_path / "names.txt", "".join(f"{name} ▃▅▇\n" for name in generate_names(3000)))
    corpus = load_corpus(Config(data_path=corpus_path, tokenizer="subword"))
    assert corpus.tokenizer.detokenize(corpus.tokenizer.tokenize("a ▃▅▇")) == "a ▃▅▇"


def test_held_out_text_that_occurs_in_training_is_reported(tmp_path):
    names = generate_names(6000)
    text = "".join(" ".join(names[start : start + 6]) + "\n" for start in range(0, len(names), 6))
    assert not load_corpus(Config(data_path=write_text(tmp_path / "once.txt", text))).notices
    notices = load_corpus(
        Config(data_path=write_text(tmp_path / "twice.txt", f"{text}Reprint\n{text}"), split="tail")
    ).notices
    assert "100% of the test split also occurs in the training split" in notices[-1]


def test_narrow_terminal_wraps_at_spaces(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("COLUMNS", "40")
    monkeypatch.setenv("TERM", "xterm")
    value = "several hyphenated-words " * 5
    ConsoleReporter(quiet=False).print_row("label", value)
    lines = capsys.readouterr().err.splitlines()
    assert max(map(len, lines)) <= 40
    assert " ".join(lines).split() == ["label", *value.split()]


def test_notebook_gets_plain_standard_output(corpus_path, tmp_path, capsys, caplog, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")  # As ipykernel sets it.
    monkeypatch.setitem(sys.modules, "ipykernel", mock.Mock())
    caplog.set_level("INFO", "tensorflow")
    tf_ptb.fit(make_tiny_config(corpus_path, tmp_path, max_steps=1))
    captured = capsys.readouterr()
    assert "run directory" in captured.out
    assert "\x1b" not in captured.out
    assert not captured.err
    assert "Assets written" not in caplog.text


@pytest.mark.parametrize(("is_terminal", "expected"), [(True, "\\x1b[31mred\n"), (False, "\x1b[31mred\n")])
def test_generated_control_characters_are_escaped_only_on_a_terminal(is_terminal, expected, monkeypatch):
    stdout = io.StringIO()
    stdout.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stdout", stdout)
    runner.print_text("\x1b[31mred")
    assert stdout.getvalue() == expected
