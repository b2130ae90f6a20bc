"""Exports one time step of the forward pass as model.tflite, using TensorFlow's LiteRT converter.

This is the only module that uses TensorFlow's private `convert_variables_to_constants_v2`.
"""

import contextlib
import io
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from tf_ptb.errors import UsageError
from tf_ptb.export.ownership import EXPORT_MARKER
from tf_ptb.export.verification import StepFunction
from tf_ptb.model import LanguageModel

_SIGNATURE_KEY = "step"
# Freezing stores the float32 weights in one protocol buffer.
_MAX_WEIGHT_BYTES = 2_000_000_000


def write_model(model: LanguageModel, path: Path, quantize: bool) -> None:
    """Converts `model` and writes it to `path`, with int8 weights if `quantize` is true."""
    weight_bytes = sum(parameter.variable.shape.num_elements() for parameter in model.parameters) * tf.float32.size
    if weight_bytes > _MAX_WEIGHT_BYTES:
        raise UsageError(
            f"--format=litert is limited to {_MAX_WEIGHT_BYTES / 1e9:.0f} GB of float32 weights, and this model has "
            f"{weight_bytes / 1e9:.1f} GB. Use --format=saved_model."
        )
    input_specs = (tf.TensorSpec([1, 1], tf.int32, "ids"), tf.TensorSpec([1, model.state_size], name="state"))

    @tf.function(autograph=False)
    def decode_step(ids: tf.Tensor, state: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        with tf.name_scope(EXPORT_MARKER):
            return model.decode_step(ids[0], state)

    # Freeze the variables, because the converter quantizes only constants.
    frozen_step = convert_variables_to_constants_v2(decode_step.get_concrete_function(*input_specs))

    def run_frozen_step(ids: tf.Tensor, state: tf.Tensor) -> dict[str, tf.Tensor]:
        log_probs, next_state = frozen_step(ids, state)
        return {"log_probs": log_probs[None], "next_state": next_state}

    with tempfile.TemporaryDirectory() as temp_directory, contextlib.redirect_stdout(io.StringIO()):
        signatures = {_SIGNATURE_KEY: tf.function(run_frozen_step, input_specs, autograph=False)}
        tf.saved_model.save(tf.Module(), temp_directory, signatures)
        converter = tf.lite.TFLiteConverter.from_saved_model(temp_directory)
        converter.optimizations = [tf.lite.Optimize.DEFAULT] if quantize else []
        path.write_bytes(converter.convert())


def load_model(path: Path) -> StepFunction:
    """Loads the LiteRT model at `path` and returns a function that runs one time step."""
    signature_runner = Interpreter(model_content=path.read_bytes()).get_signature_runner(_SIGNATURE_KEY)

    def run_step(ids: np.ndarray, state: np.ndarray) -> list[np.ndarray]:
        outputs = signature_runner(ids=ids, state=state)
        return [outputs["log_probs"], outputs["next_state"]]

    return run_step
