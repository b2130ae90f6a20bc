"""The data-parallel training loop: each replica computes the gradients of its shard of the batch."""

import tensorflow as tf

from tf_ptb.training.gradients import Gradient
from tf_ptb.training.loop import TrainingLoop


class ReplicatedTrainingLoop(TrainingLoop):
    """Makes the same update as `TrainingLoop`. Create it in the same `tf.distribute` scope as its model."""

    def train_step(
        self, window: tf.Tensor, state: tf.Tensor, step: tf.Tensor, learning_rate: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        strategy = self.model.distribute_strategy
        per_replica_outputs = strategy.run(super().train_step, (window, state, step, learning_rate))
        return strategy.experimental_local_results(per_replica_outputs)[0]

    def compute_gradients(
        self, window: tf.Tensor, state: tf.Tensor, step: tf.Tensor
    ) -> tuple[tf.Tensor, list[Gradient], tf.Tensor]:
        """Returns the loss, gradients and next state of the global batch, reduced over the replicas."""
        context = tf.distribute.get_replica_context()
        shard_size = self.model.batch_size // context.num_replicas_in_sync
        rows = context.replica_id_in_sync_group * shard_size + tf.range(shard_size)
        loss, gradients, local_state = super().compute_gradients(tf.gather(window, rows), tf.gather(state, rows), step)

        dense_gradients = [gradient for gradient in gradients if not isinstance(gradient, tf.IndexedSlices)]
        # Other replicas' rows are zero here, so the same all-reduce also assembles the global state.
        state = tf.scatter_nd(rows[:, None], local_state, state.shape)
        loss, state, *dense_sums = context.all_reduce("sum", [loss, state, *dense_gradients])

        global_gradients = []
        for gradient in gradients:
            if isinstance(gradient, tf.IndexedSlices):
                # Only the embedding rows that the batch uses are exchanged.
                values, indices = context.all_gather([gradient.values, gradient.indices], axis=0)
                global_gradients.append(tf.IndexedSlices(values, indices, gradient.dense_shape))
            else:
                global_gradients.append(dense_sums.pop(0))
        return loss, global_gradients, state


def create_local_strategy(batch_size: int) -> tf.distribute.Strategy:
    """Returns a strategy over the largest number of local devices that divides `batch_size`."""
    devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
    device_count = max(count for count in range(1, len(devices) + 1) if batch_size % count == 0)
    if device_count == 1:
        return tf.distribute.get_strategy()
    return tf.distribute.MirroredStrategy([device.name for device in devices[:device_count]])
