"""The only use of Keras's private record of which operation produced a symbolic tensor."""

from typing import Any, NamedTuple

import keras


class Producer(NamedTuple):
    operation: Any  # A layer, or an op of keras.ops.
    inputs: tuple[Any, ...]
    outputs: list[keras.KerasTensor]


def get_producer(tensor: keras.KerasTensor) -> Producer:
    """Returns the call that produced `tensor`."""
    operation, call_index, _ = tensor._keras_history
    call = operation._inbound_nodes[call_index]
    return Producer(operation, tuple(call.arguments.args), list(call.outputs))
