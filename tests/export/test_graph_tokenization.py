"""The SavedModel's string ops, against the Python implementations."""

import collections
import itertools
import random
import unicodedata

import numpy as np
import pytest
import tensorflow as tf

from tests.support import RAW_SENTENCES, generate_corpus_text, generate_random_unicode
from tf_ptb.export.saved_model import string_ops as graph_ops
from tf_ptb.export.saved_model import unicode
from tf_ptb.export.saved_model.tokenization import GraphTokenizer
from tf_ptb.inference.context import ContextJoiner
from tf_ptb.stored_formats import LEGACY_CHARS_TOKENIZER
from tf_ptb.text.tokenizers import string_ops
from tf_ptb.text.tokenizers.factory import create_tokenizer
from tf_ptb.text.tokenizers.subword_training import learn_tokens
from tf_ptb.text.vocabulary import Vocabulary

TEXTS = [*RAW_SENTENCES, "", "<s> a </s>", "é" * 450, " " * 450 + "a", "Mr Lee can't pay $1,250.50 at 7 1/2"]
TEXTS += [generate_random_unicode(random.Random(seed)) for seed in range(500)]


def decode_strings(tensor):
    return [text.decode() for text in tensor.numpy()]


@pytest.mark.parametrize("name", ["subword", "chars", "words", "prose", "ptb", "legacy"])
def test_graph_tokenizer_matches_python_on_random_unicode(name):
    corpus = unicodedata.normalize("NFC", generate_corpus_text() + "\n".join(TEXTS[:200]))
    if name in ("subword", "chars"):
        vocabulary = Vocabulary(learn_tokens(name, corpus, 10**6, 10_000))
        tokenizer = create_tokenizer(name, vocabulary)
    else:
        tokenizer = LEGACY_CHARS_TOKENIZER if name == "legacy" else create_tokenizer(name, None)
        vocabulary = Vocabulary.from_counts(collections.Counter(tokenizer.tokenize(corpus)), 500)
    graph_tokenizer = GraphTokenizer(tokenizer, vocabulary)
    expected_tokens = list(map(tokenizer.tokenize, TEXTS))
    tokens = graph_tokenizer.tokenize(tf.constant(TEXTS))
    assert [[token.decode() for token in row] for row in tokens.to_list()] == expected_tokens

    expected_ids, expected_spelling = vocabulary.tokens_to_ids(sum(expected_tokens, []))
    ids, spelling = graph_tokenizer.tokens_to_ids(tokens.values)
    assert ids.numpy().tolist() == expected_ids
    np.testing.assert_allclose(spelling, expected_spelling, rtol=1e-6)

    random_ids = np.random.default_rng(0).integers(len(vocabulary), size=(300, 9), dtype=np.int32)
    expected_texts = [tokenizer.detokenize(vocabulary.ids_to_tokens(row)) for row in random_ids]
    assert decode_strings(graph_tokenizer.decode_ids(tf.RaggedTensor.from_tensor(random_ids))) == expected_texts


@pytest.mark.parametrize("eos", [False, True])
def test_context_joining_in_graph_matches_python(eos):
    joiner = ContextJoiner("words", Vocabulary(["<eos>", "<unk>"]))

    def join_texts(ops, no_suffix, context, text):
        suffix = joiner.get_next_suffix(ops, no_suffix, joiner.prepare_text(ops, context, False))
        return joiner.join_with_context(ops, suffix, joiner.prepare_text(ops, text, eos))

    contexts = TEXTS[::-1]
    expected = [join_texts(string_ops, "", context, text) for context, text in zip(contexts, TEXTS, strict=True)]
    actual = join_texts(graph_ops, tf.constant([""] * len(TEXTS)), tf.constant(contexts), tf.constant(TEXTS))
    assert decode_strings(actual) == expected


@pytest.mark.parametrize(("form", "normalize"), [("NFD", unicode.decompose), ("NFC", unicode.compose)])
def test_normalization_matches_unicodedata(form, normalize):
    surrogates = range(0xD800, 0xE000)
    all_characters = "".join(chr(code_point) for code_point in range(1, 0x30000) if code_point not in surrogates)
    texts = ["", all_characters, unicodedata.normalize("NFD", all_characters)]
    texts += [generate_random_unicode(random.Random(seed)) for seed in range(2000)]
    # Vowel signs of Tulu-Tigalari, Gurung Khema and Kirat Rai, which can be either element of a composing pair.
    for vowel_signs in (
        [0x1138B, 0x113B8, 0x113C2, 0x113C5],
        [0x1611E, 0x1611F, 0x16121, 0x16129],
        [0x16D63, 0x16D67, 0x16D68],
    ):
        texts += map("".join, itertools.product(map(chr, vowel_signs), repeat=5))
    actual = normalize(tf.constant(texts)).numpy()
    assert [text.decode() for text in actual] == [unicodedata.normalize(form, text) for text in texts]


def test_decompose_decodes_only_unique_spans_that_may_change(monkeypatch):
    decoded_spans = []
    original_decode = tf.strings.unicode_decode

    def record_decode_call(spans, encoding):
        decoded_spans.extend(spans.numpy())
        return original_decode(spans, encoding)

    monkeypatch.setattr(tf.strings, "unicode_decode", record_decode_call)
    unicode.decompose.python_function(tf.constant(["word " * 100_000 + "café café"]))
    assert decoded_spans == ["é".encode()]
