"""A byte-bigram model of spellings, which an out-of-vocabulary word pays for in addition to `<unk>`."""

from collections.abc import Iterable

import numpy as np

from tf_ptb.utils.array_ops import Array, ArrayOps

# No token contains a line feed, so it marks both the start and the end of a word.
BOUNDARY = "\n"
_BYTE_VALUES = 256


def join_words(words: Iterable[str]) -> np.ndarray:
    """Returns the UTF-8 bytes of `words`, int32 [bytes], with a boundary before and after each."""
    data = BOUNDARY.join(["", *words, ""]).encode("utf-8", "replace")
    return np.frombuffer(data, np.uint8).astype(np.int32)


def estimate_bigram_log_probs(words: Iterable[str]) -> np.ndarray:
    """Returns log P(next byte | byte), float32 [256, 256]. The probabilities of all spellings sum to 1.

    Each word type counts once, since new words resemble rare words more than frequent ones.
    """
    data = join_words(words)
    flat_counts = np.bincount(_BYTE_VALUES * data[:-1] + data[1:], minlength=_BYTE_VALUES**2)
    bigram_counts = flat_counts.reshape(_BYTE_VALUES, _BYTE_VALUES)
    unigram_probabilities = (bigram_counts.sum(axis=0) + 1) / (bigram_counts.sum() + _BYTE_VALUES)
    # Witten-Bell smoothing: the backoff weight of a byte is its number of distinct successors.
    successor_counts = np.maximum(np.count_nonzero(bigram_counts, axis=1), 1)
    weights = bigram_counts + successor_counts[:, None] * unigram_probabilities
    weights[ord(BOUNDARY), ord(BOUNDARY)] = 0  # No word is empty.
    with np.errstate(divide="ignore"):
        return np.log(weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


def compute_spelling_log_probs(xp: ArrayOps, bigram_log_probs: np.ndarray, data: Array, word_count: Array) -> Array:
    """Returns each word's log-probability, float32 [word_count], for `data` as `join_words` lays it out."""
    byte_log_probs = xp.gather(bigram_log_probs.ravel(), _BYTE_VALUES * data[:-1] + data[1:])
    word_indices = xp.cumsum(xp.cast(data[:-1] == ord(BOUNDARY), "int32")) - 1
    return xp.cast(xp.segment_sum(byte_log_probs, word_indices, word_count), "float32")
