"""Autocomplete, on word-level, subword and character models."""

import itertools
import tracemalloc

import numpy as np
import pytest

import tf_ptb
from tests.support import (
    compute_reference_log_probs,
    generate_corpus_text,
    make_tiny_config,
    run_command_in_process,
    train_without_export,
    write_text,
)
from tf_ptb.text.tokenizers import subword_training

# The byte tokens 0x30 to 0x7F, which include the ASCII digits and letters.
ALPHANUMERIC_BYTE_PREFIXES = ("<0x3", "<0x4", "<0x5", "<0x6", "<0x7")


def compute_reference_probabilities(model, text):
    """Returns the probability of `text`, and the distribution of the next token, [V]."""
    ids = [model.vocabulary.tokens.index(token) for token in ["<eos>", *model.tokenize(text)]]
    log_probs = compute_reference_log_probs(model.network.get_parameters(), ids)
    return np.exp(log_probs[range(len(ids) - 1), ids[1:]].sum()), np.exp(log_probs[-1])


def is_boundary_token(token):
    return token.startswith(("▁", "<")) and not token.startswith(ALPHANUMERIC_BYTE_PREFIXES)


@pytest.mark.parametrize(("context", "prefix"), [("", ""), ("The baker ", ""), ("Zoë sells ", "b"), ("", "Q")])
def test_suggest_matches_brute_force_for_word_model(model, context, prefix):
    _, next_probabilities = compute_reference_probabilities(model, context)
    probabilities = dict(zip(model.vocabulary.tokens, next_probabilities, strict=True))
    matching_tokens = [token for token in probabilities if token.startswith(prefix)]
    prefix_probability = sum(probabilities[token] for token in matching_tokens)
    words = [token for token in matching_tokens if token[0].isalnum()]
    top_words = sorted(words, key=probabilities.get, reverse=True)[:4]
    expected = [(word, pytest.approx(probabilities[word] / prefix_probability, rel=1e-4)) for word in top_words]
    assert model.suggest(context + prefix, 4) == expected


@pytest.mark.parametrize("tokenizer", ["subword", "chars"])
def test_suggest_matches_brute_force_for_subword_and_character_models(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(subword_training, "_CHARACTERS_PER_SUBWORD", 1000)
    corpus_words = np.random.default_rng(0).choice(["a", "ab", "aba", "b", "ba", "bba", "baa"], (300, 4))
    corpus_path = write_text(tmp_path / "corpus.txt", "\n".join(map(" ".join, corpus_words)))
    train_without_export(make_tiny_config(corpus_path, tmp_path / "run", tokenizer=tokenizer, total_epoch=2))
    model = tf_ptb.load(tmp_path / "run")
    is_boundary = np.array([is_boundary_token(token) for token in model.vocabulary.tokens])
    candidates = ["".join(letters) for length in range(1, 7) for letters in itertools.product("ab", repeat=length)]
    for context, prefix in [("", ""), ("ab ", ""), ("ab ", "b"), ("a ", "ba")]:
        joint_probabilities = {}
        for word in candidates:
            if word.startswith(prefix):
                text_probability, next_probabilities = compute_reference_probabilities(model, context + word)
                joint_probabilities[word] = text_probability * next_probabilities[is_boundary].sum()
        expected_words = sorted(joint_probabilities, key=joint_probabilities.get, reverse=True)[:3]
        top_probability = joint_probabilities[expected_words[0]]
        expected_ratios = [joint_probabilities[word] / top_probability for word in expected_words]
        words, probabilities = zip(*model.suggest(context + prefix), strict=True)
        assert list(words) == expected_words
        assert np.array(probabilities) / probabilities[0] == pytest.approx(expected_ratios, rel=0.01)
        assert 0.3 < sum(probabilities) < 1


def test_suggest_reuses_cached_prefix_after_keystroke_or_backspace(any_run, any_model, monkeypatch):
    model = tf_ptb.load(any_run)
    text = generate_corpus_text(40) + "The baker sel"
    assert model.suggest(text)[0].word == "sells"
    scorer = model._scorer
    original_prefill = scorer.prefill_contexts
    prefilled_texts = []

    def record_prefill(texts, *arguments):
        prefilled_texts.extend(texts)
        return original_prefill(texts, *arguments)

    monkeypatch.setattr(scorer, "prefill_contexts", record_prefill)
    prompts = [text + "ls the br", *(text[:-deleted_count] for deleted_count in range(1, 150, 7))]
    cached_suggestions = [model.suggest(prompt) for prompt in prompts]
    assert max(map(len, prefilled_texts)) < 100
    assert len(prefilled_texts) < 2 * len(prompts)
    for prompt, suggestions in zip(prompts[::7], cached_suggestions[::7], strict=True):
        any_model.suggest("Something else")  # Invalidates the prefix cache.
        assert any_model.suggest(prompt) == suggestions


def test_suggest_command_prints_suggestions_and_preserves_prefix_case_on_ptb(ptb_run):
    word, probability = tf_ptb.load(ptb_run).suggest("In Th")[0]
    result = run_command_in_process("suggest", ptb_run, "--prompt=In Th", "--top_k=1")
    assert result.stdout == f"The\t{probability:.6g}\n"
    assert word == "The"


def test_suggest_returns_surface_forms_of_ptb_clitics_initialisms_and_uppercase_words(ptb_run):
    model = tf_ptb.load(ptb_run)
    expected = {"it doesn": "doesn't", "I'l": "I'll", "the firm’": "firm’s", "the U.S": "U.S.", "THE MARKE": "MARKET"}
    assert {prompt: model.suggest(prompt)[0].word for prompt in expected} == expected
    assert "wo" not in dict(model.suggest("I wo", 100))


def test_suggest_completes_a_very_long_word_in_linear_memory(subword_model):
    word = "0123456789abcdef" * 2500
    tracemalloc.start()
    try:
        suggestions = subword_model.suggest(f"Zoë {word}")
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert suggestions
    assert all(suggestion.word.startswith(word) and 0 < suggestion.probability <= 1 for suggestion in suggestions)
    assert peak_bytes < 500 * len(word)
