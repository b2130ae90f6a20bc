"""Perplexity and bits per byte. Training, the loaded model and the SavedModel all use these formulas."""

import math
import sys

import numpy as np

from tf_ptb.text.vocabulary import TextStats
from tf_ptb.utils import array_ops
from tf_ptb.utils.array_ops import Array, ArrayOps

# Perplexity is capped, since JSON cannot represent infinity.
_MAX_LOSS = math.log(sys.float_info.max) - 1


def compute_perplexity(xp: ArrayOps, total_nll: Array, token_count: Array) -> Array:
    """The arguments are float64, and `total_nll` is in nats. A text without tokens has a perplexity of 1."""
    return xp.exp(xp.minimum(total_nll / xp.maximum(token_count, 1), _MAX_LOSS))


def compute_bits_per_byte(xp: ArrayOps, total_nll: Array, byte_count: Array) -> Array:
    """The arguments are float64, and `total_nll` is in nats."""
    return total_nll / xp.maximum(byte_count, 1) / math.log(2)


def compute_line_metrics(
    xp: ArrayOps,
    log_probs: Array,
    spelling_log_probs: Array,
    is_unknown: Array,
    line_indices: Array,
    token_counts: Array,
    byte_counts: Array,
    line_count: Array,
) -> dict[str, Array]:
    """Returns the numeric fields of `Score`, each [line_count].

    `log_probs`, which include `spelling_log_probs`, `is_unknown` and `line_indices` are each [tokens].
    `token_counts` and `byte_counts` are [line_count].
    """
    totals = xp.segment_sum(log_probs, line_indices, line_count)
    return {
        "log_prob": totals,
        "tokens": token_counts,
        "unknown": xp.cast(xp.segment_sum(is_unknown, line_indices, line_count), "int32"),
        "perplexity": compute_perplexity(xp, 0 - totals, xp.cast(token_counts, "float64")),
        "spelling_log_prob": xp.segment_sum(spelling_log_probs, line_indices, line_count),
        "bits_per_byte": compute_bits_per_byte(xp, 0 - totals, xp.cast(byte_counts, "float64")),
    }


def compute_stream_metrics(
    total_nll: float, token_count: int, first_log_prob: float, stats: TextStats
) -> tuple[float, float]:
    """Returns the perplexity and the bits per byte of a text that is read as one stream.

    Perplexity covers the `token_count` tokens after the first, whose loss without spellings is `total_nll`. Bits per
    byte cover the whole text, so they add the first token, at its probability at the start of a line.
    """
    nll_after_first = total_nll - (stats.spelling_log_prob - stats.first_spelling_log_prob)
    whole_nll = total_nll - first_log_prob - stats.spelling_log_prob
    perplexity = compute_perplexity(array_ops, np.float64(nll_after_first), token_count)
    return float(perplexity), float(compute_bits_per_byte(array_ops, whole_nll, stats.byte_count))
