"""Initial embeddings from the truncated SVD of co-occurrence counts, so that similar tokens start close together."""

import numpy as np

from tf_ptb.text.batches import sample_blocks

_CONTEXT_OFFSETS = (-2, -1, 1, 2)
# The most frequent tokens are the contexts. All others share one more context.
_CONTEXT_COUNT = 500
_EXPECTED_COUNT_SMOOTHING = 0.5
_STANDARD_DEVIATION = 0.1
# Limits on time and memory: tokens beyond _MAX_ROW_COUNT get a zero vector, and a larger corpus is sampled in blocks.
_MAX_ROW_COUNT = 20_000
_MAX_BLOCK_COUNT = 2000
_TOKENS_PER_BLOCK = 1000
# The parameters of the randomized SVD (Halko, Martinsson and Tropp, 2011).
_OVERSAMPLING = 16
_POWER_ITERATIONS = 3


def compute_svd_embedding(ids: np.ndarray, token_counts: np.ndarray, embedding_size: int, seed: int) -> np.ndarray:
    """Returns embeddings, float32 [V, E], for the corpus `ids`, int [tokens], whose `token_counts` are [V]."""
    rng = np.random.default_rng(seed)
    frequent_ids = np.argsort(-token_counts, kind="stable")[: min(np.count_nonzero(token_counts), _MAX_ROW_COUNT)]
    ranks = np.full(len(token_counts), len(frequent_ids))
    ranks[frequent_ids] = np.arange(len(frequent_ids))
    pmi_matrix = _compute_pmi_matrix(ranks[sample_blocks(ids, _MAX_BLOCK_COUNT, _TOKENS_PER_BLOCK)], len(frequent_ids))
    components = _compute_scaled_singular_vectors(pmi_matrix, embedding_size, rng)
    # A random rotation spreads the variance over all E dimensions, also when there are fewer components.
    rotation, _ = np.linalg.qr(rng.standard_normal((embedding_size, components.shape[1]), np.float32))
    vectors = components @ rotation.T
    embedding = np.zeros((len(token_counts), embedding_size), np.float32)
    embedding[frequent_ids] = _STANDARD_DEVIATION * vectors / (vectors.std() or 1)
    return embedding


def _compute_pmi_matrix(ranks: np.ndarray, row_count: int) -> np.ndarray:
    """Returns each token's smoothed pointwise mutual information (PMI) with each offset and context, centred.

    `ranks`, int [tokens], is the corpus as frequency ranks, with `row_count` for all rarer tokens.
    """
    column_count = min(_CONTEXT_COUNT, row_count) + 1
    contexts = np.minimum(ranks, column_count - 1)
    matrix = np.empty((row_count, len(_CONTEXT_OFFSETS) * column_count), np.float32)
    for offset, columns in zip(_CONTEXT_OFFSETS, np.hsplit(matrix, len(_CONTEXT_OFFSETS)), strict=True):
        pair_indices = ranks * column_count + np.roll(contexts, offset)
        flat_counts = np.bincount(pair_indices, minlength=(row_count + 1) * column_count)
        counts = flat_counts.reshape(-1, column_count).astype(np.float32)
        expected_counts = np.outer(counts.sum(axis=1), counts.sum(axis=0) / len(ranks))
        columns[:] = np.log1p(counts / (expected_counts + _EXPECTED_COUNT_SMOOTHING))[:row_count] / abs(offset)
    matrix /= np.maximum(np.linalg.norm(matrix, axis=1, keepdims=True), np.finfo(np.float32).tiny)
    matrix -= matrix.mean(axis=0)
    return matrix


def _compute_scaled_singular_vectors(matrix: np.ndarray, max_rank: int, rng: np.random.Generator) -> np.ndarray:
    """Returns U √S, [rows, at most `max_rank`], of the truncated SVD of `matrix`."""
    basis = rng.standard_normal((matrix.shape[1], max_rank + _OVERSAMPLING), np.float32)
    for _ in range(_POWER_ITERATIONS):
        basis, _ = np.linalg.qr(matrix.T @ (matrix @ basis))
    left_vectors, singular_values, _ = np.linalg.svd(matrix @ basis, full_matrices=False)
    return left_vectors[:, :max_rank] * np.sqrt(singular_values[:max_rank])
