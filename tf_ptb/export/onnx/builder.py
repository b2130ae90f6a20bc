"""Translates the Keras model's symbolic graph to ONNX, node for node, with ONNX's fused recurrent ops.

ONNX Runtime prepacks weights only for those ops, and no converter produces them from a TensorFlow loop.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import onnx
from onnx import helper

from tf_ptb.export.onnx.keras_graph import get_producer
from tf_ptb.model import LanguageModel

_OPSET = 18
_IR_VERSION = 8
_INT8_MAX = 127
_ELEMENTWISE_OPS = {"Add": "Add", "Multiply": "Mul", "Sigmoid": "Sigmoid", "LogSoftmax": "LogSoftmax"}
# By Keras layer: the ONNX op, and the index of the Keras gate for each ONNX gate.
_RECURRENT_OPS = {"LSTM": ("LSTM", [0, 3, 1, 2]), "GRU": ("GRU", [0, 1, 2]), "SimpleRNN": ("RNN", [0])}


class GraphBuilder:
    """Accumulates the nodes and constants of one graph. Values are ONNX tensor names.

    Args:
        model: A model of built-in layers, from `build_export_model`.
        quantize: Store matrices in int8. Activations stay float32, so a result never depends on its batch.
    """

    def __init__(self, model: LanguageModel, quantize: bool = False) -> None:
        self.model = model
        self.constants: dict[str, np.ndarray] = {}
        self.embedding_factors: list[str] = []  # The constants whose product is the embedding matrix.
        self._quantize = quantize
        self._nodes: list[onnx.NodeProto] = []
        self._main_nodes = self._nodes
        self._weight_nodes: list[onnx.NodeProto] = []
        self._name_counter = itertools.count()
        self._weight_names: dict[int, str] = {}  # By the id of a Keras variable.
        self._states: list[str] = []
        self._next_states: list[str] = []

    def add_node(self, op_type: str, *inputs: Any, **attributes: Any) -> str:
        """Adds a node with one output. An input is a tensor name, or else a constant."""
        return self.add_multi_output_node(op_type, 1, *inputs, **attributes)[0]

    def add_multi_output_node(self, op_type: str, output_count: int, *inputs: Any, **attributes: Any) -> list[str]:
        input_names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        name = f"{op_type}_{next(self._name_counter)}"
        output_names = [f"{name}_{index}" for index in range(output_count)]
        self._nodes.append(helper.make_node(op_type, input_names, output_names, name, **attributes))
        return output_names

    def add_conditional(
        self, count: str, add_nonzero_branch: Callable[[], list[str]], add_zero_branch: Callable[[], list[str]]
    ) -> list[str]:
        """Adds an If node on the integer scalar `count`. Each callback adds its nodes and returns float outputs."""
        outer_nodes = self._nodes
        branches = {}
        for name, add_branch in {"then_branch": add_nonzero_branch, "else_branch": add_zero_branch}.items():
            self._nodes = []
            outputs = [helper.make_tensor_value_info(value, onnx.TensorProto.FLOAT, None) for value in add_branch()]
            branches[name] = helper.make_graph(self._nodes, name, [], outputs)
        self._nodes = outer_nodes
        condition = self.add_node("Cast", count, to=onnx.TensorProto.BOOL)
        return self.add_multi_output_node("If", len(outputs), condition, **branches)

    def add_recurrence(self, ids: str, state: str) -> list[str]:
        """Returns the softmax's input features, [T, B, E], and the next state, for `ids`, [T, B], and `state`, [B, S].

        ONNX Runtime's RNN ops abort if B is 0 and are undefined if T is 0, so guard this with `add_conditional`.
        """
        part_count = self.model.state_size // self.model.architecture.hidden_size
        stacked_state = self.add_node("Unsqueeze", state, [0])
        self._states = self.add_multi_output_node("Split", part_count, stacked_state, axis=2, num_outputs=part_count)
        self._next_states = []
        features = self._translate_tensor(self.model.softmax.input, {id(self.model.symbolic_ids): ids})
        return [features, self.add_node("Squeeze", self.add_node("Concat", *self._next_states, axis=2), [0])]

    def add_logits(self, logits: keras.KerasTensor, features: str) -> str:
        """Returns the value of `logits`, a tensor of the model's output layers, for `features`, [N, E]."""
        return self._translate_tensor(logits, {id(self.model.softmax.input): features})

    def build_model(
        self,
        name: str,
        inputs: Sequence[onnx.ValueInfoProto],
        outputs: Sequence[tuple[str, onnx.ValueInfoProto]],
        initializers: Sequence[onnx.TensorProto],
    ) -> onnx.ModelProto:
        """Returns the model. Each of `outputs` is a value and the declaration that renames it."""
        renames = {value: declaration.name for value, declaration in outputs}
        for node in self._main_nodes:
            node.output[:] = [renames.get(value, value) for value in node.output]
        nodes = self._weight_nodes + self._main_nodes
        graph = helper.make_graph(nodes, name, inputs, [declaration for _, declaration in outputs], initializers)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION)

    def _add_constant(self, value: Any) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants[name] = np.asarray(value, order="C")
        return name

    def _add_matrix(self, matrix: np.ndarray, reduction_axis: int) -> str:
        """Adds a weight matrix. In int8, each slice along `reduction_axis` has its own scale."""
        if not self._quantize:
            return self._add_constant(matrix)
        max_magnitudes = np.abs(matrix).max(axis=reduction_axis, keepdims=True)
        scales = np.where(max_magnitudes > 0, max_magnitudes / _INT8_MAX, 1).astype(np.float32)
        # These nodes belong to the main graph, where a runtime folds them into a constant once, as it loads.
        outer_nodes = self._nodes
        self._nodes = self._weight_nodes
        integers = self.add_node("Cast", np.round(matrix / scales).astype(np.int8), to=onnx.TensorProto.FLOAT)
        name = self.add_node("Mul", integers, scales)
        self._nodes = outer_nodes
        return name

    def _translate_tensor(self, tensor: Any, translated: dict[int, str]) -> Any:
        """Adds the nodes that compute `tensor`. `translated` maps the ids of finished tensors to their values."""
        if isinstance(tensor, list | tuple):
            return [self._translate_tensor(item, translated) for item in tensor]
        if not isinstance(tensor, keras.KerasTensor):
            return np.float32(tensor)
        if id(tensor) not in translated:
            producer = get_producer(tensor)
            values = self._translate_operation(producer.operation, *self._translate_tensor(producer.inputs, translated))
            translated |= zip(map(id, producer.outputs), values, strict=True)
        return translated[id(tensor)]

    def _translate_operation(self, operation: Any, *inputs: Any) -> list[str]:
        class_name = type(operation).__name__
        if class_name in _RECURRENT_OPS:
            return [self._translate_recurrent_layer(operation, *_RECURRENT_OPS[class_name], *inputs)]
        match class_name:
            case "Embedding":
                constant_count = len(self.constants)
                embeddings = self._add_matrix(operation.embeddings.numpy(), 1)
                self.embedding_factors = list(self.constants)[constant_count:]
                return [self.add_node("Gather", embeddings, *inputs)]
            case "Rescaling":
                return [self.add_node("Mul", *inputs, np.float32(operation.scale))]
            case "Dense":
                return [self._translate_dense_layer(operation, *inputs)]
            case "Split":
                count = operation.indices_or_sections
                return self.add_multi_output_node("Split", count, *inputs, axis=-1, num_outputs=count)
            case "Concatenate":
                return [self.add_node("Concat", *inputs[0], axis=-1)]
        return [self.add_node(_ELEMENTWISE_OPS[class_name], *inputs)]

    def _translate_dense_layer(self, layer: keras.layers.Dense, inputs: str) -> str:
        if id(layer.kernel) not in self._weight_names:
            self._weight_names[id(layer.kernel)] = self._add_matrix(layer.kernel.numpy(), 0)
        kernel = self._weight_names[id(layer.kernel)]
        # Only output layers have a bias, and `add_logits` gives them the matrix that Gemm requires.
        if layer.use_bias:
            return self.add_node("Gemm", inputs, kernel, layer.bias.numpy())
        return self.add_node("MatMul", inputs, kernel)

    def _translate_recurrent_layer(
        self, layer: keras.layers.RNN, op_type: str, gate_order: list[int], inputs: str
    ) -> str:
        def reorder_gates(weight: keras.Variable) -> np.ndarray:
            blocks = np.split(weight.numpy(), len(gate_order), axis=-1)
            return np.concatenate([blocks[gate] for gate in gate_order], axis=-1)

        kernels = [
            self._add_matrix(reorder_gates(kernel).T[None], 2)
            for kernel in (layer.cell.kernel, layer.cell.recurrent_kernel)
        ]
        # ONNX has an input bias and a recurrent bias. Of the Keras layers, only the GRU has both.
        bias = reorder_gates(layer.cell.bias).ravel()
        bias = np.pad(bias, (0, 2 * len(gate_order) * layer.units - len(bias)))[None]
        state = self._states[len(self._next_states) :][: len(layer.state_size)]
        attributes = {"hidden_size": layer.units}
        if op_type == "RNN":
            attributes["activations"] = [keras.activations.serialize(layer.activation).capitalize()]
        if op_type == "GRU":
            attributes["linear_before_reset"] = 1
        outputs, *next_state = self.add_multi_output_node(
            op_type, 1 + len(state), inputs, *kernels, bias, "", *state, **attributes
        )
        self._next_states += next_state
        return self.add_node("Squeeze", outputs, [1])
