import itertools
import random
import re
import unicodedata

import numpy as np
import pytest

from tests.support import RAW_SENTENCES, generate_corpus_text, generate_random_unicode, normalize_reference
from tf_ptb.text import oov_model
from tf_ptb.text.tokenizers.subword_training import learn_tokens
from tf_ptb.text.tokenizers.subwords import SubwordTokenizer
from tf_ptb.utils import array_ops

ROUND_TRIP_TEXTS = [
    *("यह घर है।", "„Ja“, sagte er.", "Он — врач.", "@ann #fun", "https://example.org/a", "said--and", "£5"),
    *(
        'if x:\n    y = a.b("c")',
        "a\n\tb",
        "\u3000北京",
        "▁ <eos> <unk> <sp> <0x41>",
        "a\u200bb\0\ufffd",
        "ends in a space ",
    ),
]


@pytest.fixture(scope="module", params=["subword", "chars"])
def tokenizer(request):
    text = generate_corpus_text() + "\n".join(ROUND_TRIP_TEXTS * 5)
    return SubwordTokenizer(request.param, learn_tokens(request.param, text, 10**6, 10_000))


def tokenize_texts(tokenizer, texts):
    return [[unicodedata.normalize("NFC", token) for token in tokenizer.tokenize(text)] for text in texts]


def test_tokenize_round_trips_any_text_without_unk(tokenizer):
    texts = [
        *ROUND_TRIP_TEXTS,
        "",
        "x" * 1000,
        " " * 1000,
        *(generate_random_unicode(random.Random(seed)) for seed in range(500)),
    ]
    tokens = tokenize_texts(tokenizer, texts)
    assert not any("<unk>" in row for row in tokens)
    actual = list(map(tokenizer.detokenize, tokens))
    assert actual[: len(ROUND_TRIP_TEXTS)] == ROUND_TRIP_TEXTS
    assert actual == list(map(normalize_reference, texts))


def test_tokenize_selects_longest_matching_subword(tokenizer):
    vocabulary_subwords = set(tokenizer.token_bytes) - {b"<unk>"}
    texts = [
        *ROUND_TRIP_TEXTS,
        *RAW_SENTENCES,
        generate_corpus_text(20),
        *(generate_random_unicode(random.Random(seed)) for seed in range(100)),
    ]
    for text, tokens in zip(texts, tokenize_texts(tokenizer, texts), strict=True):
        remaining_bytes = normalize_reference(text).encode()
        for token in tokens:
            longest_match = max(
                (subword for subword in vocabulary_subwords if remaining_bytes.startswith(subword)), key=len
            )
            byte_match = re.fullmatch("<0x(..)>", token)
            token_bytes = token.replace("▁", " ").replace("<sp>", " ").replace("<eos>", "\n").encode()
            assert (bytes.fromhex(byte_match[1]) if byte_match else token_bytes) == longest_match
            remaining_bytes = remaining_bytes.removeprefix(longest_match)
        assert not remaining_bytes


def test_detokenize_returns_valid_utf8_for_random_byte_tokens(tokenizer):
    tokens = np.random.default_rng(0).choice([f"<0x{byte:02X}>" for byte in range(0xB0, 0xF5)], (50, 9))
    assert any(tokenizer.detokenize(row).encode() for row in tokens.tolist())


def test_learn_tokens_scales_vocabulary_with_corpus_size_up_to_max_size():
    sample = generate_corpus_text()
    small_corpus_tokens = learn_tokens("subword", sample, corpus_byte_count=10**4, max_size=999)
    large_corpus_tokens = learn_tokens("subword", sample, corpus_byte_count=10**6, max_size=999)
    capped_tokens = learn_tokens("subword", sample, corpus_byte_count=10**6, max_size=260)
    assert len(capped_tokens) == 260
    assert len(small_corpus_tokens) < len(capped_tokens) < len(large_corpus_tokens)
    assert {"▁sells", "北", "京"} <= set(large_corpus_tokens)
    assert "北京" not in large_corpus_tokens
    # The 241 fallback bytes and the 2 special tokens are included regardless of `max_size`.
    assert len(learn_tokens("chars", "", 0, 3)) == 243


def test_oov_model_is_normalized_and_prefers_words_similar_to_vocabulary():
    bigram_log_probs = oov_model.estimate_bigram_log_probs(generate_corpus_text().split())
    bigram_probs = np.exp(bigram_log_probs.astype(np.float64))
    boundary = ord("\n")
    start_probs = np.delete(bigram_probs[boundary], boundary)
    transition_probs = np.delete(np.delete(bigram_probs, boundary, 0), boundary, 1)
    end_probs = np.delete(bigram_probs[:, boundary], boundary)
    # Sum over words of every length, as a geometric series of the transition matrix.
    total_probability = start_probs @ np.linalg.solve(np.eye(255) - transition_probs, end_probs)
    assert total_probability == pytest.approx(1, abs=1e-5)
    assert bigram_probs[boundary, boundary] == 0

    data = oov_model.join_words(["ab", "bakes", "xqzjw"])
    log_probs = oov_model.compute_spelling_log_probs(array_ops, bigram_log_probs, data, 3)
    expected = sum(bigram_log_probs[bigram] for bigram in itertools.pairwise(b"\nab\n"))
    assert log_probs[0] == pytest.approx(expected)
    assert log_probs[1] > log_probs[2] + 10
