"""The arithmetic of one decoding step, as array functions that run on NumPy and inside the SavedModel."""

import math
from collections.abc import Callable
from typing import NamedTuple

from tf_ptb.utils.array_ops import Array, ArrayOps

# Token healing considers at most this many tokens at the end of a prompt as the start of one longer token.
MAX_BACKTRACK_TOKENS = 8
# Limits on one call, over all samples or beams: the tokens generated, and the logits of one step.
_MAX_GENERATED_TOKENS = 5_000_000
_MAX_LOGITS = 200_000_000
# Samples are generated in groups, since each holds several arrays of the vocabulary's size.
_LOGITS_PER_GROUP = 8_000_000
# Below this, decoding is greedy: dividing by the temperature in float32 would not preserve the tokens' order.
_MIN_TEMPERATURE = 1e-5
# A smaller top_p could round to zero, which would reject every token.
_MIN_TOP_P = 1e-30
_BLOCK_SIZE = 128
_MAX_UNBLOCKED_VOCAB_SIZE = 2048


class SamplingParameters(NamedTuple):
    inverse_temperature: Array
    top_k: Array  # Infinite if disabled, as is top_p.
    top_p: Array
    is_truncated: Array


def resolve_sampling_parameters(xp: ArrayOps, temperature: Array, top_k: Array, top_p: Array) -> SamplingParameters:
    """Converts the scalar options of `Decoding`, each float32."""
    top_k = xp.where(temperature < _MIN_TEMPERATURE, 1.0, top_k)
    return SamplingParameters(
        inverse_temperature=1 / xp.maximum(temperature, _MIN_TEMPERATURE),
        top_k=xp.where(top_k > 0, top_k, math.inf),
        top_p=xp.where(top_p < 1, xp.maximum(top_p, _MIN_TOP_P), math.inf),
        is_truncated=(top_k > 0) | (top_p < 1),
    )


def evaluate_size_limits(row_count: Array, max_tokens: Array, vocab_size: int) -> dict[str, Array]:
    """Maps each limit on a call's time and memory to whether `row_count` samples or beams satisfy it."""
    max_rows = _MAX_LOGITS // vocab_size
    return {
        f"max_tokens × the number of samples or beams must be at most {_MAX_GENERATED_TOKENS:,}": (
            row_count * max_tokens <= _MAX_GENERATED_TOKENS
        ),
        f"with {vocab_size:,} tokens in the vocabulary, num_samples and beam_size must be at most {max_rows:,}": (
            row_count <= max_rows
        ),
    }


def get_sample_group_size(vocab_size: int) -> int:
    return max(_LOGITS_PER_GROUP // vocab_size, 1)


def mask_logits(xp: ArrayOps, logits: Array, is_allowed: Array) -> Array:
    return xp.where(is_allowed, logits, -math.inf)


def sample_next_tokens(
    xp: ArrayOps, logits: Array, parameters: SamplingParameters, sample_uniform: Callable[[Array], Array]
) -> Array:
    """Samples ids, [B], from `logits`, [B, V], with temperature, top-k and top-p.

    `sample_uniform(attempt)` returns independent random numbers in (0, 1], float32 [2, B, 1], for attempts from 0.
    """
    weights = xp.exp((logits - xp.reduce_max(logits)[:, None]) * parameters.inverse_temperature)
    ids = _sample_categorical(xp, weights, sample_uniform(0))
    return xp.cond(
        parameters.is_truncated,
        lambda: _rejection_sample_top_k_top_p(xp, ids, weights, parameters, sample_uniform),
        lambda: ids,
    )


def _sample_categorical(xp: ArrayOps, weights: Array, uniform: Array) -> Array:
    """Samples an index, [B], from each row of `weights`, [B, V]. `uniform` is [2, B, 1].

    A cumulative sum over a large vocabulary is slow, so it samples a block of tokens and then a token in the block.
    """
    vocab_size = weights.shape[1]
    if vocab_size <= _MAX_UNBLOCKED_VOCAB_SIZE:
        return _invert_cdf(xp, weights, uniform[0])
    block_count = math.ceil(vocab_size / _BLOCK_SIZE)
    blocks = xp.reshape(xp.pad_columns(weights, -vocab_size % _BLOCK_SIZE), [-1, block_count, _BLOCK_SIZE])
    block_indices = _invert_cdf(xp, xp.reduce_sum(blocks), uniform[0])
    return block_indices * _BLOCK_SIZE + _invert_cdf(xp, xp.gather_per_row(blocks, block_indices), uniform[1])


def _invert_cdf(xp: ArrayOps, weights: Array, uniform: Array) -> Array:
    cdf = xp.cumsum(weights)
    # The threshold is in (0, total], so the first index to reach it always has a positive weight.
    return xp.find_first_true(cdf >= uniform * cdf[:, -1:])


def _rejection_sample_top_k_top_p(
    xp: ArrayOps, ids: Array, weights: Array, parameters: SamplingParameters, sample_uniform: Callable[[Array], Array]
) -> Array:
    """Turns samples `ids`, [B], from `weights`, [B, V], into samples from the top k and top p, without sorting.

    A token is accepted if fewer than k tokens are more probable, and those sum to less than p. Otherwise one of those
    is sampled, which roughly halves the candidates.
    """
    max_mass = parameters.top_p * xp.reduce_sum(weights)

    def find_rejected(ids: Array) -> tuple[Array, Array]:
        is_higher = xp.cast(weights > xp.gather_per_row(weights, ids)[:, None], "float32")
        higher_weights = weights * is_higher
        return higher_weights, (xp.reduce_sum(is_higher) >= parameters.top_k) | (
            xp.reduce_sum(higher_weights) >= max_mass
        )

    def resample_rejected(attempt: Array, ids: Array, higher_weights: Array, is_rejected: Array) -> tuple[Array, ...]:
        ids = xp.where(is_rejected, _sample_categorical(xp, higher_weights, sample_uniform(attempt)), ids)
        return attempt + 1, ids, *find_rejected(ids)

    variables = (1, ids, *find_rejected(ids))
    return xp.while_loop(lambda *variables: xp.reduce_any(variables[-1]), resample_rejected, variables)[1]


def extend_beams(xp: ArrayOps, beam_log_probs: Array, logits: Array, beam_size: Array) -> tuple[Array, Array, Array]:
    """Returns the log-probabilities, parent beams and token ids, each [beam_size], of the best extensions.

    `beam_log_probs` is [B], and `logits`, [B, V], are the masked log-probabilities of the next token.
    """
    vocab_size = logits.shape[1]
    beam_log_probs, indices = xp.top_k(xp.reshape(beam_log_probs[:, None] + logits, [-1]), beam_size)
    return beam_log_probs, indices // vocab_size, indices % vocab_size


def compute_probabilities(xp: ArrayOps, log_probs: Array, is_allowed: Array) -> Array:
    """Returns `log_probs`, [..., V], as probabilities that are renormalized over the allowed tokens."""
    logits = mask_logits(xp, log_probs, is_allowed)
    return xp.exp(logits - _compute_logsumexp(xp, logits)[..., None])


def heal_prompt(
    xp: ArrayOps, log_probs: Array, tail_ids: Array, ranks: Array, rank_ranges: Array
) -> tuple[Array, Array]:
    """Token healing: chooses how many of a prompt's last K tokens to keep, reading the rest as a token's prefix.

    Args:
        log_probs: [K + 1, V]. Row r is the next-token distribution after keeping r tokens.
        tail_ids: The last tokens of the prompt, [K].
        ranks: `PrefixIndex.ranks`, [V].
        rank_ranges: [K + 1, 2]. Row r has the ranks of the tokens that extend the bytes of the tokens not kept.

    Returns:
        The most probable number of tokens to keep, and which tokens may then come next, bool [V].
    """
    is_allowed = (ranks >= rank_ranges[:, :1]) & (ranks < rank_ranges[:, 1:])
    # Each row's probability is relative to that of keeping all K tokens, so it is divided by those that it drops.
    tail_log_probs = xp.pad_columns(xp.gather_per_row(log_probs[:-1], tail_ids)[None], 1)[0]
    dropped_log_probs = xp.cumsum(tail_log_probs[::-1])[::-1]
    kept_count = xp.argmax(_compute_logsumexp(xp, mask_logits(xp, log_probs, is_allowed)) - dropped_log_probs)
    return kept_count, is_allowed[kept_count]


def _compute_logsumexp(xp: ArrayOps, logits: Array) -> Array:
    # The floor keeps a fully masked row at minus infinity instead of NaN.
    maxima = xp.maximum(xp.reduce_max(logits), -1e30)
    return xp.log(xp.reduce_sum(xp.exp(logits - maxima[..., None]))) + maxima
