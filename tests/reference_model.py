"""The 2014 model in built-in Keras layers with autodiff: the reference implementation for tf_ptb's kernels."""

import keras
import numpy as np
import tensorflow as tf


class ReferenceCifgCell(keras.layers.Layer):
    """The equations of Greff et al. (2017), for which Keras has no layer."""

    def __init__(self, units):
        super().__init__()
        self.units = units
        self.state_size = [units, units]

    def build(self, input_shape):
        shapes = [(input_shape[-1], 3 * self.units), (self.units, 3 * self.units), (3 * self.units,)]
        self.kernel, self.recurrent_kernel, self.bias = (self.add_weight(shape, "random_normal") for shape in shapes)

    def call(self, inputs, states):
        h, c = states
        f, g, o = tf.split(inputs @ self.kernel + h @ self.recurrent_kernel + self.bias, 3, axis=1)
        c = tf.sigmoid(f) * c + (1 - tf.sigmoid(f)) * tf.tanh(g)
        h = tf.sigmoid(o) * tf.tanh(c)
        return h, [h, c]


REFERENCE_LAYERS = {
    "lstm": keras.layers.LSTM,
    "cifg": lambda units, **kwargs: keras.layers.RNN(ReferenceCifgCell(units), **kwargs),
    "gru": keras.layers.GRU,
    "rnn": keras.layers.SimpleRNN,
}


class ReferenceModel:
    """A stateful Sequential model, initialized with the `weights` from `LanguageModel.get_parameters`."""

    def __init__(self, weights, cell, batch_size):
        embedding_matrix, *recurrent_weights, _softmax_kernel, _softmax_bias = weights
        vocab_size, hidden_size = embedding_matrix.shape
        num_layers = len(recurrent_weights) // 3  # Each layer has a kernel, a recurrent kernel and a bias.
        self.recurrent_layers = [
            REFERENCE_LAYERS[cell](hidden_size, return_sequences=True, stateful=True) for _ in range(num_layers)
        ]
        embedding = keras.layers.Embedding(vocab_size, hidden_size)
        inputs = keras.Input(batch_shape=(batch_size, None), dtype="int32")
        self.model = keras.Sequential([inputs, embedding, *self.recurrent_layers, keras.layers.Dense(vocab_size)])
        self.model.set_weights(weights)

    def get_state(self):
        """Returns the layers' states in the layout of `LanguageModel.state`, [B, state_size]."""
        return np.concatenate([state.numpy() for layer in self.recurrent_layers for state in layer.states], axis=1)

    def compute_loss_and_gradients(self, window, masks=None, activation_penalty=0, embedding_penalty=0):
        """Returns the loss of `window` [B, T + 1], summed over time and averaged over the batch, and the gradients.

        `masks` has one dropout mask for the embedding and one per recurrent layer. The penalties are included in the
        gradients but not in the returned loss.
        """
        with tf.GradientTape() as tape:
            activations = tf.constant(window[:, :-1])
            for depth, layer in enumerate(self.model.layers[:-1]):
                activations = layer(activations) * (masks[depth] if masks else 1.0)
            logits = self.model.layers[-1](activations)
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(window[:, 1:], logits)
            loss = tf.reduce_sum(losses) / len(window)
            penalty = activation_penalty * tf.reduce_sum(tf.reduce_mean(activations**2, axis=[0, 2]))
            penalty += embedding_penalty * losses.shape[1] * tf.reduce_sum(self.model.layers[0].embeddings ** 2)
        gradients = tape.gradient([loss, penalty], self.model.trainable_weights)
        return float(loss), [tf.convert_to_tensor(gradient).numpy() for gradient in gradients]

    def apply_sgd_update(self, gradients, learning_rate, max_norm):
        """Applies one SGD update with `gradients` clipped to the global norm `max_norm`. Returns the unclipped norm."""
        global_norm = np.sqrt(sum(np.sum(np.square(gradient, dtype=np.float64)) for gradient in gradients))
        for weight, gradient in zip(self.model.trainable_weights, gradients, strict=True):
            weight.assign_sub(learning_rate * min(1, max_norm / global_norm) * gradient)
        return global_norm


def compute_relative_error(actual, expected):
    """Returns the L2 norm of `actual - expected`, divided by that of `expected`."""
    return np.linalg.norm(np.asarray(actual, np.float64) - expected) / max(np.linalg.norm(expected), 1e-12)
