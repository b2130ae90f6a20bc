"""Builds the graph that inference/session.py runs. Unlike model.onnx, it computes only what a call asks for."""

import json
import zlib

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from tf_ptb.export.onnx.builder import GraphBuilder
from tf_ptb.export.ownership import EXPORT_MARKER
from tf_ptb.inference.session import CHECKSUM_KEY, EMBEDDINGS_KEY, WEIGHTS_LOCATION, GraphFiles
from tf_ptb.model import LanguageModel
from tf_ptb.model.shapes import get_cluster_ranges


def build_inference_graph(model: LanguageModel, quantize: bool = False, weights: bytes | None = None) -> GraphFiles:
    """Returns the graph of `model`, which comes from `build_export_model`. `Session` documents its inputs.

    The weights are stored outside the graph, which lifts protobuf's 2 GB limit. If `weights` is given, it must
    contain their bytes, as model.onnx does, and the graph refers to them there.
    """
    builder = GraphBuilder(model, quantize)
    embedding_size = model.architecture.effective_embedding_size

    def add_recurrence() -> list[str]:
        features, next_state = builder.add_recurrence("ids", "state")
        return [builder.add_node("Reshape", features, [-1, embedding_size]), next_state]

    features, next_state = builder.add_conditional(
        builder.add_node("Size", "ids"),
        add_recurrence,
        lambda: [builder.add_node("Identity", "features"), builder.add_node("Identity", "state")],
    )
    (target_log_probs,) = builder.add_conditional(
        builder.add_node("Size", "targets"),
        lambda: [_add_target_log_probs(builder, features, "targets")],
        lambda: [builder.add_node("Identity", np.zeros(0, np.float32))],
    )

    def add_distributions() -> list[str]:
        selected_features = builder.add_node("Gather", features, "distribution_rows")
        return [builder.add_node("LogSoftmax", builder.add_logits(model.symbolic_logits, selected_features))]

    (log_probs,) = builder.add_conditional(
        builder.add_node("Size", "distribution_rows"),
        add_distributions,
        lambda: [builder.add_node("Identity", np.zeros((0, model.vocab_size), np.float32))],
    )

    declare = helper.make_tensor_value_info
    inputs = [
        declare("ids", TensorProto.INT32, ["T", "B"]),
        declare("state", TensorProto.FLOAT, ["B", model.state_size]),
        declare("features", TensorProto.FLOAT, ["N", embedding_size]),
        declare("targets", TensorProto.INT64, ["M", 2]),
        declare("distribution_rows", TensorProto.INT64, ["K"]),
    ]
    outputs = [
        (builder.add_node("Identity", features), declare("output_features", TensorProto.FLOAT, [None, embedding_size])),
        (next_state, declare("next_state", TensorProto.FLOAT, ["B", model.state_size])),
        (target_log_probs, declare("target_log_probs", TensorProto.FLOAT, ["M"])),
        (log_probs, declare("log_probs", TensorProto.FLOAT, ["K", model.vocab_size])),
    ]
    initializers, weights = _externalize_weights(builder.constants, weights)
    graph = builder.build_model(EXPORT_MARKER, inputs, outputs, initializers)
    factors = [builder.constants[name] for name in builder.embedding_factors]
    factor_layouts = [(factor.shape, factor.dtype.str, weights.index(factor.tobytes())) for factor in factors]
    helper.set_model_props(graph, {CHECKSUM_KEY: str(zlib.crc32(weights)), EMBEDDINGS_KEY: json.dumps(factor_layouts)})
    return GraphFiles(graph.SerializeToString(), weights)


def _add_target_log_probs(builder: GraphBuilder, features: str, targets: str) -> str:
    """Returns the log-probabilities, [M], of `targets`, [M, 2]: a row of `features`, [N, E], and a token id.

    With an adaptive softmax, each target costs the head and at most its own tail.
    """
    model = builder.model
    add_node = builder.add_node
    head_logits = builder.add_logits(model.softmax.output, features)
    if not model.tails:
        return add_node("GatherND", add_node("LogSoftmax", head_logits), targets)

    head, *tails = get_cluster_ranges(model.architecture, model.vocab_size)
    rows, token_ids = builder.add_multi_output_node("Split", 2, targets, axis=1, num_outputs=2)
    # The head has one extra entry for each tail, which stands for all of the tail's tokens.
    head_indices = token_ids
    for tail_index, tail in enumerate(tails):
        is_in_tail = add_node("GreaterOrEqual", token_ids, tail.start)
        head_indices = add_node("Where", is_in_tail, len(head) + tail_index, head_indices)
    head_logits = add_node("Concat", head_logits, builder.add_logits(model.tails.entries.output, features), axis=1)
    log_probs = add_node(
        "GatherND", add_node("LogSoftmax", head_logits), add_node("Concat", rows, head_indices, axis=1)
    )

    for tail_index, (tail, layer) in enumerate(zip(tails, model.tails.clusters, strict=True)):
        is_in_tail = add_node("Equal", head_indices, len(head) + tail_index)
        indices = add_node("Gather", add_node("NonZero", is_in_tail), 0)
        tail_features = add_node("GatherND", features, add_node("Gather", rows, indices))
        tail_log_probs = add_node("LogSoftmax", builder.add_logits(layer.output, tail_features))
        tail_targets = add_node("Sub", add_node("Gather", token_ids, indices), tail.start)
        selected = add_node("Squeeze", add_node("GatherElements", tail_log_probs, tail_targets, axis=1), [1])
        log_probs = add_node("ScatterElements", log_probs, indices, selected, reduction="add")
    return log_probs


def _externalize_weights(constants: dict[str, np.ndarray], weights: bytes | None) -> tuple[list[TensorProto], bytes]:
    """Returns the initializers, with each weight as a byte range of `weights`, and `weights`, built if it is None."""
    # Integer constants are axes and indices, which ONNX Runtime needs in the graph for shape inference.
    external_arrays = {name: array for name, array in constants.items() if array.dtype != np.int64 and array.size > 1}
    initializers = [
        numpy_helper.from_array(array, name) for name, array in constants.items() if name not in external_arrays
    ]
    next_offset = 0
    for name, array in external_arrays.items():
        offset = next_offset if weights is None else weights.index(array.tobytes())
        next_offset += array.nbytes
        data_type = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = TensorProto(name=name, dims=array.shape, data_type=data_type, data_location=TensorProto.EXTERNAL)
        for key, value in {"location": WEIGHTS_LOCATION, "offset": offset, "length": array.nbytes}.items():
            tensor.external_data.add(key=key, value=str(value))
        initializers.append(tensor)
    if weights is None:
        weights = b"".join(array.data for array in external_arrays.values())
    return initializers, weights
