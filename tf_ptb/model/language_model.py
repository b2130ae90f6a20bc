"""The language model: a stateful Keras model of Embedding, LSTM layers and a Dense softmax.

Tensor shapes use B for the batch size, T for time steps, V for the vocabulary size, E for the embedding size, H for
the hidden size, and N for a flattened T × B.
"""

import dataclasses
import enum
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras.layers import Dense, Embedding, Rescaling

from tf_ptb.config import Architecture, Regularization, field_specs
from tf_ptb.model import output_layers
from tf_ptb.model.dropout import Dropout
from tf_ptb.model.kernels.cells import CELLS
from tf_ptb.model.kernels.xla import cast_to_float32, flatten_to_rows
from tf_ptb.model.output_layers import Tails, TiedDense, apply_projection
from tf_ptb.model.recurrent_stack import create_recurrent_layer, run_recurrent_layer
from tf_ptb.model.shapes import get_cluster_ranges

# Tied embeddings are initialized at the softmax's scale, which is too small for inputs, so they are scaled on input.
_TIED_INPUT_SCALE = 4.0
# The fraction of the uniform initialization that is added to a precomputed embedding.
_EMBEDDING_NOISE_FRACTION = 0.3
_NO_REGULARIZATION = Regularization()


class ParameterRole(enum.Enum):
    EMBEDDING = enum.auto()  # The embedding matrix and the softmax's kernels.
    HIDDEN_MATRIX = enum.auto()  # The recurrent layers', projection's and gate's kernels.
    BIAS = enum.auto()


class Parameter(NamedTuple):
    name: str
    role: ParameterRole
    variable: tf.Variable


@keras.saving.register_keras_serializable(package="tf_ptb")
class LanguageModel(keras.Model):
    """The LSTM language model of Zaremba, Sutskever and Vinyals (2014), with the extensions in `architecture`.

    The state is one float32 [B, state_size] tensor that concatenates each layer's h (and c), lowest layer first.

    Args:
        batch_size: The row count of `self.state`, which carries the state from one call to the next.
        precision: The dtype of matmuls in training. Everything else is float32, regardless of Keras's dtype policy.
        for_export: Use only built-in Keras layers: stateful recurrent layers, no CIFG and no weight tying.
    """

    def __init__(
        self,
        vocab_size: int,
        architecture: Architecture,
        regularization: Regularization = _NO_REGULARIZATION,
        batch_size: int = 1,
        precision: str = "float32",
        for_export: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs | {"dtype": "float32"})
        if for_export:
            architecture = get_export_architecture(architecture)
        self.architecture = Architecture.from_config(architecture)
        self.regularization = Regularization.from_config(regularization)
        self.vocab_size = vocab_size
        self.batch_size = batch_size
        self.precision = precision
        hidden_size = architecture.hidden_size
        embedding_size = architecture.effective_embedding_size
        head_range, *tail_ranges = get_cluster_ranges(architecture, vocab_size)

        def create_softmax_layer(id_range: range, name: str) -> Dense:
            if architecture.tie_weights and not for_export:
                return TiedDense(self.embedding, id_range, name=name, dtype="float32")
            return Dense(len(id_range), name=name, dtype="float32")

        # Keras stores weights by attribute path, so the layers' attribute names are part of the file format.
        self.embedding = Embedding(vocab_size, embedding_size, name="embedding", dtype="float32")
        self.input_scale = None
        if architecture.tie_weights:
            self.input_scale = Rescaling(_TIED_INPUT_SCALE, name="input_scale", dtype="float32")

        # Each layer is a keras.layers.LSTM, unless `architecture.cell` selects another cell.
        self.recurrent_layers = [
            create_recurrent_layer(architecture.cell, hidden_size, f"layer_{index + 1}", stateful=for_export)
            for index in range(architecture.num_layers)
        ]

        self.gate = _create_projection(hidden_size, "gate") if architecture.gate_outputs else None
        self.projection = _create_projection(embedding_size, "projection") if embedding_size != hidden_size else None
        self.softmax = create_softmax_layer(head_range, "softmax")
        self.tails = Tails(architecture, tail_ranges, create_softmax_layer) if tail_ranges else None

        self.state_size = architecture.num_layers * CELLS[architecture.cell].state_parts * hidden_size
        self.state = self.add_weight((batch_size, self.state_size), "zeros", trainable=False, name="state")
        self.seeds = keras.random.SeedGenerator()

        # A symbolic forward pass builds the weights and records the output shapes for summary().
        self.symbolic_ids = keras.Input(batch_shape=(batch_size, None), dtype="int32")
        symbolic_features, _ = self.compute_features(self.symbolic_ids, self.initial_state(batch_size))
        self.symbolic_logits = self.compute_logits(symbolic_features)
        self.built = True

    def call(
        self,
        ids: tf.Tensor,
        state: tf.Tensor | None = None,
        training: bool = False,
        targets: tf.Tensor | None = None,
        seed: tf.Tensor | None = None,
    ) -> tf.Tensor | tuple[tf.Tensor, tf.Tensor]:
        """Returns the logits [B, T, V] for `ids`, int [B, T].

        Args:
            state: If None, the call reads and updates `self.state`, and B must equal `batch_size`. Otherwise it is
                [B, state_size] for any B, `self.state` is unchanged, and the result is (outputs, final state).
            targets: int32 [B, T]. If set, the outputs are the targets' log-probabilities [B, T] instead of logits.
            seed: int32 [2], the seed of the dropout masks.
        """
        is_stateful_call = state is None
        if is_stateful_call:
            if ids.shape[0] not in (None, self.batch_size):
                raise ValueError(
                    f"ids has {ids.shape[0]} rows, but the model's state has batch_size={self.batch_size}. "
                    "Pass `state` to use another batch size."
                )
            ids = tf.ensure_shape(ids, [self.batch_size, None])
            state = tf.stop_gradient(self.state)

        features, state = self.compute_features(tf.transpose(ids), state, training, seed)
        if targets is None:
            outputs = self.compute_logits(cast_to_float32(tf.transpose(features, [1, 0, 2])))
        else:
            flat_features = flatten_to_rows(features)
            flat_targets = tf.reshape(tf.transpose(targets), [-1])
            log_probs = self.compute_target_log_probs(flat_features, flat_targets, training)
            outputs = tf.transpose(tf.reshape(log_probs, tf.shape(features)[:2]))

        if not is_stateful_call:
            return outputs, state
        self.state.assign(state)
        return outputs

    def compute_features(
        self,
        ids: tf.Tensor,
        state: tf.Tensor,
        training: bool = False,
        seed: tf.Tensor | None = None,
        max_length: int = 0,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Runs the embedding and recurrent layers on `ids`, int [T, B]. Returns features [T, B, H] and the final state.

        If `max_length` is positive, the time loops are compiled with XLA, once for this B and any T <= `max_length`.
        """
        if training and seed is None:
            seed = tf.cast(self.seeds.next(), tf.int32)
        regularization = self.regularization if training else _NO_REGULARIZATION
        dropout = Dropout(regularization, seed, len(self.recurrent_layers))

        embeddings = self.embedding(ids)
        if self.input_scale:
            embeddings = self.input_scale(embeddings)
        if training:
            embeddings = tf.cast(embeddings, self.precision)
        embeddings = dropout.drop_embeddings(embeddings, ids, self.vocab_size)
        embeddings = dropout.drop_activations(embeddings, depth=0)

        cell = CELLS[self.architecture.cell]
        initial_states = tf.split(state, len(self.recurrent_layers), axis=1)
        final_states = []
        outputs = embeddings
        for depth, layer in enumerate(self.recurrent_layers, start=1):
            layer_state = tuple(tf.split(initial_states[depth - 1], cell.state_parts, axis=1))
            kernel_mask = dropout.sample_recurrent_mask([layer.units, cell.gates * layer.units], depth, self.precision)
            outputs, layer_state = run_recurrent_layer(
                cell, layer, outputs, layer_state, training, kernel_mask, max_length
            )
            outputs = dropout.drop_activations(outputs, depth)
            final_states.append(layer_state)
        if training:
            self._add_penalties(outputs)

        if self.gate:
            # The input-to-output gate of Takase, Suzuki and Nagata (2017), doubled so that its initial value is near 1.
            outputs *= 2 * keras.ops.sigmoid(apply_projection(self.gate, embeddings))
        return outputs, tf.concat(tf.nest.flatten(final_states), axis=1)

    def compute_logits(self, features: tf.Tensor) -> tf.Tensor:
        """Returns the logits [..., V] for `features`, float32 [..., H]."""
        features = apply_projection(self.projection, features)
        logits = self.softmax(features)
        if not self.tails:
            return logits
        return keras.ops.concatenate([logits, *self.tails.compute_logits(features)], axis=-1)

    def compute_target_log_probs(self, features: tf.Tensor, targets: tf.Tensor, training: bool = False) -> tf.Tensor:
        """Returns the log-probabilities, float32 [N], of `targets`, int32 [N], given `features` [N, H].

        This is much faster than gathering them from the result of `compute_logits`.
        """
        features = apply_projection(self.projection, features)
        return output_layers.compute_log_probs(self.softmax, self.tails, features, targets, training)

    def decode_step(self, ids: tf.Tensor, state: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Runs one time step on `ids`, int32 [B]. Returns next-token log-probabilities [B, V] and the next state."""
        features, state = self.compute_features(ids[None], state)
        return tf.nn.log_softmax(self.compute_logits(features[0])), state

    def initial_state(self, batch_size: int | tf.Tensor) -> tf.Tensor:
        """Returns the zero state, float32 [batch_size, state_size]."""
        return tf.zeros([batch_size, self.state_size])

    def reset_states(self) -> None:
        """Sets `self.state` to zero."""
        self.state.assign(self.initial_state(self.batch_size))

    @property
    def parameters(self) -> list[Parameter]:
        """All trainable weights, in the order in which checkpoints store them."""
        parameters = [Parameter("embedding", ParameterRole.EMBEDDING, self.embedding.embeddings.value)]
        for layer in [*self.recurrent_layers, self.projection, self.gate]:
            if layer is not None:
                parameters += _get_layer_parameters(layer, ParameterRole.HIDDEN_MATRIX)
        tail_layers = self.tails.layers if self.tails else []
        for layer in [self.softmax, *tail_layers]:
            parameters += _get_layer_parameters(layer, ParameterRole.EMBEDDING)
        return parameters

    def get_parameters(self) -> list[np.ndarray]:
        """Returns the values of `parameters`."""
        return [parameter.variable.numpy() for parameter in self.parameters]

    def set_parameters(self, values: list[np.ndarray]) -> None:
        """Assigns `values` to `parameters`, in order."""
        for parameter, value in zip(self.parameters, values, strict=True):
            parameter.variable.assign(value)

    def initialize_weights(
        self, scale: float, seed: int = 0, token_counts: np.ndarray | None = None, embedding: np.ndarray | None = None
    ) -> None:
        """Initializes the weights uniformly in [-scale, scale), and the recurrent layers' biases to zero.

        If `token_counts` [V] is set, the softmax's biases are initialized to the add-one smoothed unigram distribution.
        If `embedding` [V, E] is set, the embedding is initialized to it plus a fraction of the uniform noise.
        """
        rng = np.random.default_rng(seed)
        shapes = [parameter.variable.shape for parameter in self.parameters]
        self.set_parameters([scale * (2 * rng.random(shape, np.float32) - 1) for shape in shapes])
        for layer in self.recurrent_layers:
            *_, bias = layer.weights
            bias.assign(tf.zeros_like(bias))
        if embedding is not None:
            self.embedding.embeddings.assign(embedding + _EMBEDDING_NOISE_FRACTION * self.embedding.embeddings)
        if token_counts is not None:
            smoothed_counts = token_counts + 1
            output_layers.initialize_unigram_bias(self.softmax, self.tails, smoothed_counts / np.sum(smoothed_counts))

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "vocab_size": self.vocab_size,
            "batch_size": self.batch_size,
            "precision": self.precision,
            "architecture": field_specs.to_dict(self.architecture),
            "regularization": field_specs.to_dict(self.regularization),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> LanguageModel:
        arguments = dict(config)
        arguments["architecture"] = Architecture(**config["architecture"])
        arguments["regularization"] = Regularization(**config["regularization"])
        return cls(**arguments)

    def _add_penalties(self, outputs: tf.Tensor) -> None:
        """Adds per-token L2 penalties on the top layer's `outputs` [T, B, H] and the embedding to Keras's `losses`."""
        if coefficient := self.regularization.activation_penalty:
            self.add_loss(coefficient * tf.reduce_mean(tf.square(cast_to_float32(outputs))))
        if coefficient := self.regularization.embedding_penalty:
            # l2_loss is half the sum of squares.
            self.add_loss(coefficient * 2 * tf.nn.l2_loss(self.embedding.embeddings.value))


def get_export_architecture(architecture: Architecture) -> Architecture:
    """Returns the architecture that exported files have: an LSTM in place of a CIFG."""
    architecture = Architecture.from_config(architecture)
    return dataclasses.replace(architecture, cell="lstm") if architecture.cell == "cifg" else architecture


def _create_projection(units: int, name: str) -> Dense:
    return Dense(units, use_bias=False, name=name, dtype="float32")


def _get_layer_parameters(layer: keras.layers.Layer, matrix_role: ParameterRole) -> list[Parameter]:
    """Returns the weights of a Dense or recurrent `layer`. All except the bias have the role `matrix_role`."""
    parameters = []
    for weight in layer.weights:
        role = ParameterRole.BIAS if weight.name == "bias" else matrix_role
        parameters.append(Parameter(f"{layer.name}/{weight.name}", role, weight.value))
    return parameters
