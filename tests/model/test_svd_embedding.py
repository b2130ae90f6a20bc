import numpy as np
import pytest

from tests.reference_model import compute_relative_error
from tf_ptb.model import svd_embedding
from tf_ptb.model.svd_embedding import compute_svd_embedding

CLASS_COUNT = 6
VOCAB_SIZE = 60


def sample_class_cycle(token_count):
    """Returns ids whose classes, id % CLASS_COUNT, repeat in order. The member of each class is random."""
    members = np.random.default_rng(0).integers(VOCAB_SIZE // CLASS_COUNT, size=token_count)
    return (members * CLASS_COUNT + np.arange(token_count) % CLASS_COUNT).astype(np.int32)


def embed_corpus(ids, embedding_size, vocab_size=VOCAB_SIZE):
    return compute_svd_embedding(ids, np.bincount(ids, minlength=vocab_size), embedding_size, seed=0)


def test_embedding_has_the_inner_products_of_an_exact_svd():
    ids = sample_class_cycle(3000)
    blocks = []
    for offset in (-2, -1, 1, 2):
        counts = np.zeros((VOCAB_SIZE, VOCAB_SIZE))
        for index, token_id in enumerate(ids):
            counts[token_id, ids[(index + offset) % len(ids)]] += 1
        expected_counts = np.outer(counts.sum(1), counts.sum(0)) / len(ids)
        blocks.append(np.log(1 + counts / (expected_counts + 0.5)) / abs(offset))
    matrix = np.hstack(blocks)
    matrix /= np.linalg.norm(matrix, axis=1, keepdims=True)
    left_vectors, singular_values, _ = np.linalg.svd(matrix - matrix.mean(0))
    rank = CLASS_COUNT - 1  # Centring removes one dimension.
    expected = left_vectors[:, :rank] * singular_values[:rank] ** 0.5
    expected *= 0.1 / expected.std()

    actual = embed_corpus(ids, rank)
    assert compute_relative_error(actual @ actual.T, expected @ expected.T) < 1e-3


def test_sampled_corpus_groups_frequent_tokens_by_class_and_leaves_rare_ones_zero(monkeypatch):
    monkeypatch.setattr(svd_embedding, "_MAX_BLOCK_COUNT", 3)
    monkeypatch.setattr(svd_embedding, "_MAX_ROW_COUNT", 50)
    ids = sample_class_cycle(20_000)
    embedding = embed_corpus(ids, 8)
    counts = np.bincount(ids)
    has_vector = embedding.any(axis=1)
    assert has_vector.sum() == 50
    assert counts[has_vector].min() >= counts[~has_vector].max()
    similarities = embedding[has_vector] @ embedding[has_vector].T
    classes = np.flatnonzero(has_vector) % CLASS_COUNT
    is_same_class = classes[:, None] == classes
    assert similarities[is_same_class].min() > similarities[~is_same_class].max()


@pytest.mark.parametrize("ids", [[0], [0] * 50, [2, 1] * 9], ids=["one_token", "one_type", "two_types"])
def test_embedding_is_finite_when_it_is_wider_than_the_vocabulary(ids):
    embedding = embed_corpus(np.array(ids), 32, vocab_size=3)
    assert embedding.shape == (3, 32)
    assert np.isfinite(embedding).all()


def test_tokens_that_never_occur_get_zero_vectors_and_do_not_change_the_others():
    ids = sample_class_cycle(3000)
    embedding = embed_corpus(ids, 8, vocab_size=10 * VOCAB_SIZE)
    assert not embedding[VOCAB_SIZE:].any()
    np.testing.assert_array_equal(embedding[:VOCAB_SIZE], embed_corpus(ids, 8))
