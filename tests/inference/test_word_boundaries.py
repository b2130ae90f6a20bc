"""Tests word boundaries in the context's separator, per-word surprisal and suggestions."""

import itertools
import math

import numpy as np
import pytest

import tf_ptb
from tests.support import compute_reference_log_probs, make_tiny_config, train_without_export, write_text

pytestmark = pytest.mark.filterwarnings("ignore::tf_ptb.InputWarning")


@pytest.mark.parametrize(
    ("context", "separator", "text"),
    [
        ("A sailor", "", ", slowly"),
        ("A sailor", " ", "(slowly)"),
        ("A sailor (", "", "slowly)"),
        ("¿", "", "Qué"),
        ("今日は", "", "「晴れ」"),
        ("晴れ。", "", "明日"),
        ("วันนี้", "", "อากาศดี"),
        ("he,", " ", "she"),
    ],
)
def test_context_and_text_are_joined_as_they_would_be_written(subword_model, context, separator, text):
    (whole,) = subword_model.score([context + separator + text])
    (start,) = subword_model.score([context], eos=False)
    (end,) = subword_model.score([text], context)
    assert start.log_prob + end.log_prob == pytest.approx(whole.log_prob, abs=1e-3)


def test_word_surprisal_includes_its_end_and_excludes_that_of_the_previous_word(subword_model):
    tokens = subword_model.vocabulary.tokens
    ends_word = np.array(
        [token[0] in "▁李明北京" or token in ("<eos>", "<0x09>", "<0x0B>", "<0x0C>") for token in tokens]
    )

    def compute_whole_words_log_prob(text):
        ids = [tokens.index(token) for token in ["<eos>", *subword_model.tokenize(text)]]
        log_probs = compute_reference_log_probs(subword_model.network.get_parameters(), ids)
        return log_probs[np.arange(len(ids) - 1), ids[1:]].sum() + np.logaddexp.reduce(log_probs[-1, ends_word])

    expected_bits = (compute_whole_words_log_prob("The") - compute_whole_words_log_prob("The bak")) / math.log(2)
    assert subword_model.score(["The bak sells"], per_word=True)[0].words[1].bits == pytest.approx(expected_bits, 1e-3)
    (word,) = subword_model.score(["bak"], "The", eos=False, per_word=True)[0].words
    assert word.bits == pytest.approx(expected_bits, 1e-3)


def test_probabilities_of_whole_words_sum_to_at_most_one(subword_model):
    words = {word[:length] for word in ("baker", "café", "sells", "counts", "paints") for length in range(1, 7)}
    scores = subword_model.score(sorted(words), "The", eos=False, per_word=True)
    assert 0.01 < sum(2 ** -score.words[0].bits for score in scores) <= 1


@pytest.mark.parametrize("prompt", ["The baker😀", "The baker ❤️", "The baker،", "The baker؟", "The baker,"])
def test_suggest_after_emoji_or_closing_punctuation_predicts_a_new_word(subword_model, prompt):
    suggestions = subword_model.suggest(prompt)
    assert suggestions
    assert suggestions == subword_model.suggest(prompt + " ")


def test_suggest_completes_the_word_after_a_dash(model):
    assert {word for word, _ in model.suggest("The--sail")} == {"sailor"}


def test_suggest_continues_a_thai_phrase(tmp_path):
    lines = ["วันนี้อากาศดี", "วันนี้ฝนตก"]
    corpus_path = write_text(tmp_path / "thai.txt", "\n".join(itertools.islice(itertools.cycle(lines), 600)))
    train_without_export(make_tiny_config(corpus_path, tmp_path / "run", tokenizer="subword", total_epoch=2))
    words = [word for word, _ in tf_ptb.load(tmp_path / "run").suggest("วันนี้อา")]
    assert words
    assert not any(word.startswith("วันนี้") for word in words)
