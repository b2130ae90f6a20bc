"""Builds model.onnx, the self-contained graph for users' own programs."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from tf_ptb.errors import UsageError
from tf_ptb.export.onnx.builder import GraphBuilder
from tf_ptb.export.ownership import EXPORT_MARKER
from tf_ptb.model import LanguageModel

_MAX_PROTOBUF_BYTES = 2_000_000_000


def build_standalone_graph(model: LanguageModel, quantize: bool) -> bytes:
    """Returns a graph from `ids`, [B, T], and `state`, [B, S], to `log_probs`, [B, T, V], and `next_state`.

    `model` comes from `build_export_model`.
    """
    builder = GraphBuilder(model, quantize)
    embedding_size = model.architecture.effective_embedding_size

    def add_recurrence() -> list[str]:
        features, next_state = builder.add_recurrence(builder.add_node("Transpose", "ids"), "state")
        batch_major_features = builder.add_node("Transpose", features, perm=[1, 0, 2])
        return [builder.add_node("Reshape", batch_major_features, [-1, embedding_size]), next_state]

    def add_empty_outputs() -> list[str]:
        no_features = np.zeros((0, embedding_size), np.float32)
        return [builder.add_node("Identity", no_features), builder.add_node("Identity", "state")]

    features, next_state = builder.add_conditional(builder.add_node("Size", "ids"), add_recurrence, add_empty_outputs)
    log_probs = builder.add_node("LogSoftmax", builder.add_logits(model.symbolic_logits, features))
    shape = builder.add_node("Concat", builder.add_node("Shape", "ids"), [model.vocab_size], axis=0)
    log_probs = builder.add_node("Reshape", log_probs, shape, allowzero=1)

    byte_count = sum(array.nbytes for array in builder.constants.values())
    if byte_count > _MAX_PROTOBUF_BYTES:
        raise UsageError(
            f"--format=onnx is limited to {_MAX_PROTOBUF_BYTES / 1e9:.0f} GB, and this model needs "
            f"{byte_count / 1e9:.1f} GB. Use --format=saved_model, or --quantize for a quarter of the size."
        )
    declare = helper.make_tensor_value_info
    state_shape = ("B", model.state_size)
    inputs = [declare("ids", TensorProto.INT32, ["B", "T"]), declare("state", TensorProto.FLOAT, state_shape)]
    outputs = [
        (log_probs, declare("log_probs", TensorProto.FLOAT, ["B", "T", model.vocab_size])),
        (next_state, declare("next_state", TensorProto.FLOAT, state_shape)),
    ]
    initializers = [numpy_helper.from_array(array, name) for name, array in builder.constants.items()]
    return builder.build_model(EXPORT_MARKER, inputs, outputs, initializers).SerializeToString()
