"""Stateless dropout: the masks depend only on a seed, so checkpoints store no random generator state."""

import dataclasses

import tensorflow as tf

from tf_ptb.config import Regularization
from tf_ptb.model.kernels.xla import jit_compile


@dataclasses.dataclass(frozen=True)
class Dropout:
    """The dropout masks of one training step.

    `depth` is 0 for the embedding and 1 for the lowest recurrent layer. Each mask has a distinct `mask_index`: 0 to
    `num_layers` for the activations, `num_layers + 1` for the embedding rows, and higher for the recurrent kernels.
    """

    regularization: Regularization
    seed: tf.Tensor  # int32 [2]
    num_layers: int

    def drop_activations(self, activations: tf.Tensor, depth: int) -> tf.Tensor:
        """Applies dropout to `activations` [T, B, F]. With `lock_dropout`, all time steps use the same mask."""
        keep_prob = self.regularization.keep_prob
        if keep_prob == 1:
            return activations
        # Each replica samples the global batch's mask and slices it, so results do not depend on the replica count.
        context = tf.distribute.get_replica_context()
        length, batch_size, feature_size = tf.unstack(tf.shape(activations))
        mask_length = 1 if self.regularization.lock_dropout else length
        shape = [mask_length, context.num_replicas_in_sync * batch_size, feature_size]
        mask = self._sample_mask(shape, keep_prob, depth, activations.dtype)
        if context.num_replicas_in_sync > 1:
            first_row = context.replica_id_in_sync_group * batch_size
            mask = tf.slice(mask, [0, first_row, 0], [-1, batch_size, -1])
        return tf.ensure_shape(activations * mask, activations.shape)

    def drop_embeddings(self, embeddings: tf.Tensor, ids: tf.Tensor, vocab_size: int) -> tf.Tensor:
        """Applies embedding dropout to the `embeddings` [T, B, E] of `ids` [T, B].

        The mask has one value per token id, so all occurrences of a token are dropped together.
        """
        keep_prob = self.regularization.keep_words
        if keep_prob == 1:
            return embeddings
        mask_index = self.num_layers + 1
        mask = self._sample_mask([vocab_size, 1], keep_prob, mask_index, embeddings.dtype)
        return tf.ensure_shape(embeddings * tf.gather(mask, ids), embeddings.shape)

    def sample_recurrent_mask(self, shape: list[int], depth: int, dtype: str) -> tf.Tensor | None:
        """Returns the DropConnect mask of a layer's recurrent kernel, or None if `keep_recurrent` is 1.

        The same mask applies to every time step of the BPTT window.
        """
        keep_prob = self.regularization.keep_recurrent
        if keep_prob == 1:
            return None
        mask_index = self.num_layers + 1 + depth
        return tf.ensure_shape(self._sample_mask(shape, keep_prob, mask_index, dtype), shape)

    def _sample_mask(self, shape: list, keep_prob: float, mask_index: int, dtype: tf.DType | str) -> tf.Tensor:
        return sample_dropout_mask(tf.stack(shape), keep_prob, self.seed, tf.constant(mask_index), tf.as_dtype(dtype))


@jit_compile
def sample_dropout_mask(
    shape: tf.Tensor, keep_prob: float, seed: tf.Tensor, mask_index: tf.Tensor, dtype: tf.DType
) -> tf.Tensor:
    """Samples a mask whose elements are 1 / `keep_prob` with probability `keep_prob`, and 0 otherwise.

    `mask_index` is folded into `seed`, int32 [2], so that the masks of one training step are independent.
    """
    # Under XLA, ThreeFry is several times as fast as the default generator.
    seed = tf.random.fold_in(seed, mask_index, alg="threefry")
    uniform_samples = tf.random.stateless_uniform(shape, seed, alg="threefry")
    return tf.cast(tf.where(uniform_samples < keep_prob, 1 / keep_prob, 0.0), dtype)
