"""Weight tying and the adaptive softmax as Keras layers, and the functions that pass their weights to the kernels."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.layers import Dense, Embedding

from tf_ptb.config import Architecture
from tf_ptb.model.kernels import adaptive, softmax
from tf_ptb.model.kernels.adaptive import LogProbFunction
from tf_ptb.model.kernels.softmax import LogitsFunction
from tf_ptb.model.kernels.xla import flatten_to_rows
from tf_ptb.model.shapes import get_cluster_input_size


class TiedDense(Dense):
    """A Dense layer whose kernel is the transposed rows `id_range` of `embedding`. Its only weight is the bias."""

    def __init__(self, embedding: Embedding, id_range: range, **kwargs: Any) -> None:
        super().__init__(len(id_range), **kwargs)
        # A closure hides the embedding from Keras's attribute tracking, which would add it to this layer's weights.
        self.get_embedding_matrix = lambda: embedding.embeddings.value
        self.id_range = id_range

    def build(self, input_shape: Any) -> None:
        self.bias = self.add_weight((self.units,), "zeros", name="bias")

    @property
    def embedding_rows(self) -> tf.Tensor:
        return self.get_embedding_matrix()[self.id_range.start : self.id_range.stop]

    @property
    def kernel(self) -> tf.Tensor:
        return tf.transpose(self.embedding_rows)

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        """Returns the logits [..., units] for `inputs` [..., E]."""
        if inputs.shape[:-1] == [1]:
            # Single-row decoding is compiled. XLA computes this full matmul once for all clusters, whereas it would
            # copy a slice of the embedding matrix at every step.
            vocab_logits = tf.matmul(inputs, self.get_embedding_matrix(), transpose_b=True)
            return tf.nn.bias_add(vocab_logits[:, self.id_range.start : self.id_range.stop], self.bias)
        return tf.nn.bias_add(tf.matmul(inputs, self.embedding_rows, transpose_b=True), self.bias)

    def save_own_variables(self, store: Any) -> None:
        keras.layers.Layer.save_own_variables(self, store)

    def load_own_variables(self, store: Any) -> None:
        keras.layers.Layer.load_own_variables(self, store)


class Tails(keras.layers.Layer):
    """The tail clusters of an adaptive softmax, for rare tokens: P(token) = P(cluster) P(token | cluster).

    Keras stores weights under the names of this class and its attributes, so they are part of the file format.

    Attributes:
        id_ranges: The token ids of each tail.
        narrowings: Each tail's down-projection, or None if the tail's input size is E.
        clusters: Each tail's softmax layer.
        entries: The layer that computes one cluster logit per tail. These are normalized with the head's token logits.
    """

    def __init__(
        self, architecture: Architecture, id_ranges: list[range], create_softmax_layer: Callable[[range, str], Dense]
    ) -> None:
        super().__init__(name="tails", dtype="float32")
        embedding_size = architecture.effective_embedding_size
        self.id_ranges = id_ranges
        self.narrowings: list[Dense | None] = []
        self.clusters: list[Dense] = []
        for cluster_index, id_range in enumerate(id_ranges, start=1):
            input_size = get_cluster_input_size(architecture, cluster_index)
            projection = Dense(input_size, use_bias=False, name=f"tail_{cluster_index}_narrowing", dtype="float32")
            self.narrowings.append(projection if input_size < embedding_size else None)
            self.clusters.append(create_softmax_layer(id_range, f"tail_{cluster_index}"))
        self.entries = Dense(len(id_ranges), name="tails", dtype="float32")
        self.build((None, None, embedding_size))

    @property
    def layers(self) -> list[Dense]:
        """The sublayers, in the order in which checkpoints store their weights."""
        layers = []
        for projection, softmax_layer in zip(self.narrowings, self.clusters, strict=True):
            if projection is not None:
                layers.append(projection)
            layers.append(softmax_layer)
        return [*layers, self.entries]

    def build(self, input_shape: Any) -> None:
        """Does nothing: each sublayer builds its weights on its first call."""

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        return (*input_shape[:-1], sum(map(len, self.id_ranges)))

    def compute_logits(self, features: tf.Tensor) -> list[tf.Tensor]:
        """Returns each tail's logits [..., tail size] for `features` [..., E], on the scale of the head's logits."""
        cluster_logits = keras.ops.split(self.entries(features), len(self.clusters), axis=-1)
        tail_logits = []
        for cluster_logit, projection, layer in zip(cluster_logits, self.narrowings, self.clusters, strict=True):
            conditional_log_probs = keras.ops.log_softmax(layer(apply_projection(projection, features)))
            tail_logits.append(cluster_logit + conditional_log_probs)
        return tail_logits


def apply_projection(layer: Dense | None, inputs: tf.Tensor) -> tf.Tensor:
    """Applies a bias-free Dense `layer` to `inputs` [..., F], in their dtype. Returns `inputs` if `layer` is None."""
    if layer is None:
        return inputs
    if inputs.dtype != "bfloat16":
        return layer(inputs)
    output_shape = [*tf.unstack(tf.shape(inputs))[:-1], layer.units]
    return tf.reshape(flatten_to_rows(inputs) @ _read_weight(layer.kernel, inputs.dtype), output_shape)


def compute_log_probs(
    head: Dense, tails: Tails | None, features: tf.Tensor, targets: tf.Tensor, training: bool
) -> tf.Tensor:
    """Returns the log-probabilities, float32 [N], of `targets`, int32 [N], given `features` [N, E].

    Each cluster's matmul is fused with its softmax.
    """
    if training:
        head_function, *tail_functions = _make_training_log_prob_functions(head, tails, features.dtype)
    else:
        head_function, *tail_functions = _make_exact_log_prob_functions(head, tails)
    clusters = [adaptive.Cluster(range(head.units), head_function)]
    if tails:
        for id_range, projection, tail_function in zip(tails.id_ranges, tails.narrowings, tail_functions, strict=True):
            compute_tail_log_probs = functools.partial(_compute_projected_log_probs, projection, tail_function)
            clusters.append(adaptive.Cluster(id_range, compute_tail_log_probs))
    return adaptive.compute_log_probs(features, clusters, targets)


def _make_exact_log_prob_functions(head: Dense, tails: Tails | None) -> list[LogProbFunction]:
    """Returns the float32 inference functions of the head and of each tail."""
    logits_functions = [_make_logits_function(layer) for layer in _get_softmax_layers(head, tails)]
    if tails:
        compute_token_logits = logits_functions[0]
        compute_cluster_logits = _make_logits_function(tails.entries)

        def compute_head_logits(features: tf.Tensor) -> tf.Tensor:
            return tf.concat([compute_token_logits(features), compute_cluster_logits(features)], axis=1)

        logits_functions[0] = compute_head_logits
    return [functools.partial(softmax.compute_log_probs, compute_logits) for compute_logits in logits_functions]


def _make_logits_function(layer: Dense) -> LogitsFunction:
    """Returns a function that applies `layer`. The weights are read immediately, without a copy.

    Reading a variable inside a tf.cond would prevent the iterations of an enclosing loop from running in parallel.
    """
    is_tied = isinstance(layer, TiedDense)
    matrix = _read_weight(layer.embedding_rows if is_tied else layer.kernel, tf.float32)
    bias = _read_weight(layer.bias, tf.float32)
    return lambda features: tf.nn.bias_add(tf.matmul(features, matrix, transpose_b=is_tied), bias)


def _make_training_log_prob_functions(head: Dense, tails: Tails | None, dtype: tf.DType) -> list[LogProbFunction]:
    """Returns the custom-gradient functions of the head and of each tail, with the weights cast to `dtype`."""
    layers = _get_softmax_layers(head, tails)
    biases = [_read_weight(layer.bias, dtype) for layer in layers]
    if isinstance(head, TiedDense):
        # The gradient of a split is one concatenation, whereas each slice's gradient has the embedding's full size.
        embedding_matrix = _read_weight(head.get_embedding_matrix(), dtype)
        embedding_blocks = tf.split(embedding_matrix, [layer.units for layer in layers])
        kernels = [tf.transpose(block) for block in embedding_blocks]
    else:
        kernels = [_read_weight(layer.kernel, dtype) for layer in layers]
    if tails:
        kernels[0] = tf.concat([kernels[0], _read_weight(tails.entries.kernel, dtype)], axis=1)
        biases[0] = tf.concat([biases[0], _read_weight(tails.entries.bias, dtype)], axis=0)
    return [
        functools.partial(softmax.compute_log_probs_with_custom_gradient, kernel, bias)
        for kernel, bias in zip(kernels, biases, strict=True)
    ]


def _compute_projected_log_probs(
    projection: Dense | None, log_prob_function: LogProbFunction, features: tf.Tensor, targets: tf.Tensor
) -> tf.Tensor:
    return log_prob_function(apply_projection(projection, features), targets)


def initialize_unigram_bias(head: Dense, tails: Tails | None, probabilities: np.ndarray) -> None:
    """Sets the softmax's biases so that all-zero features give the distribution `probabilities` [V]."""
    head.bias.assign(np.log(probabilities[: head.units]))
    if tails:
        cluster_probabilities = []
        for layer, id_range in zip(tails.clusters, tails.id_ranges, strict=True):
            token_probabilities = probabilities[id_range.start : id_range.stop]
            layer.bias.assign(np.log(token_probabilities))
            cluster_probabilities.append(token_probabilities.sum())
        tails.entries.bias.assign(np.log(cluster_probabilities))


def _get_softmax_layers(head: Dense, tails: Tails | None) -> list[Dense]:
    return [head, *tails.clusters] if tails else [head]


def _read_weight(weight: keras.Variable | tf.Variable, dtype: tf.DType) -> tf.Tensor:
    return tf.cast(tf.convert_to_tensor(weight), dtype)
