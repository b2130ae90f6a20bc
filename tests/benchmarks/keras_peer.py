"""Built-in Keras layers: stateful LSTMs, sparse cross-entropy and a tf.function training step, in float32."""

import itertools

import keras
import tensorflow as tf

from tests.reference_model import ReferenceModel
from tests.support import create_model
from tf_ptb.text.batches import Batches


def create_candidates(workload):
    config = workload.config
    initial_weights = create_model(config, len(workload.tokens)).get_parameters()
    model = ReferenceModel(initial_weights, config.cell, config.batch_size).model
    optimizer = keras.optimizers.SGD(config.learning_rate, global_clipnorm=config.max_grad_norm)
    batches = Batches(workload.train_ids, config.batch_size, config.num_steps)
    batch_indices = itertools.cycle(range(batches.steps_per_epoch))

    @tf.function
    def train_step(window):
        with tf.GradientTape() as tape:
            losses = keras.losses.sparse_categorical_crossentropy(
                window[:, 1:], model(window[:, :-1]), from_logits=True
            )
            loss = tf.reduce_sum(losses) / config.batch_size
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    def train_next_batch():
        train_step(batches.get_window(next(batch_indices), 1))
        return batches.tokens_per_batch

    return {"default": train_next_batch}
