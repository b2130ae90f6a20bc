import itertools

import numpy as np
import pytest
import tensorflow as tf

from tf_ptb import Config
from tf_ptb.model.dropout import Dropout, sample_dropout_mask


def test_dropout_masks_have_unit_mean_and_are_independent_across_time_mask_index_step_and_seed():
    keep_prob = 0.35

    def sample_mask(seed, step, mask_index):
        """Returns a mask of two time steps, flattened to one row per time step."""
        shape = tf.constant([2, 100, 200])
        mask = sample_dropout_mask(shape, keep_prob, tf.constant([seed, step]), tf.constant(mask_index), tf.float32)
        return mask.numpy().reshape(2, -1)

    masks = np.concatenate([sample_mask(*key) for key in itertools.product(range(2), range(3), range(3))])
    assert np.unique(masks) == pytest.approx([0, 1 / keep_prob])
    np.testing.assert_allclose(masks.mean(axis=1), 1, atol=0.04)
    assert np.abs(np.corrcoef(masks) - np.eye(len(masks))).max() < 0.035
    np.testing.assert_array_equal(sample_mask(0, 0, 0), masks[:2])


def test_drop_embeddings_drops_all_occurrences_of_a_token_together():
    keep_prob = 0.8
    vocab_size = 999
    dropout = Dropout(Config(keep_words=keep_prob), tf.constant([0, 0]), num_layers=2)
    ids = tf.stack([tf.range(vocab_size)] * 2)
    embeddings = dropout.drop_embeddings(tf.ones([2, vocab_size, 4]), ids, vocab_size).numpy()
    assert (embeddings == embeddings[0, :, :1]).all()
    assert np.mean(embeddings == 1 / keep_prob) == pytest.approx(keep_prob, abs=0.05)
