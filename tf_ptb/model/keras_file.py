"""Saves and loads model.keras, which contains only built-in Keras layers and so loads without tf_ptb."""

import threading
import warnings
from pathlib import Path

import keras

from tf_ptb.errors import UsageError
from tf_ptb.model.cifg_layer import CifgLayer, add_input_gate, remove_input_gate
from tf_ptb.model.language_model import LanguageModel
from tf_ptb.model.output_layers import TiedDense

# Warning filters are shared by all threads, so they must be restored in order.
_warning_filters_lock = threading.Lock()


def save_model(export_model: LanguageModel, path: Path) -> None:
    """Writes a model from `build_export_model` to `path`."""
    _build_keras_model(export_model).save(path)


def build_export_model(model: LanguageModel) -> LanguageModel:
    """Returns a copy of `model` that uses only built-in Keras layers.

    Tied layers get a separate copy of the kernel, and CIFG layers become the equivalent LSTM layers.
    """
    export_model = LanguageModel(model.vocab_size, model.architecture, for_export=True)
    weights_by_name = {parameter.name: parameter.variable for parameter in model.parameters}
    tail_layers = model.tails.clusters if model.tails else []
    for layer in [model.softmax, *tail_layers]:
        if isinstance(layer, TiedDense):
            weights_by_name[f"{layer.name}/kernel"] = layer.kernel
    for name in _get_cifg_parameter_names(model):
        weights_by_name[name] = add_input_gate(weights_by_name[name])
    export_model.set_parameters([weights_by_name[parameter.name].numpy() for parameter in export_model.parameters])
    return export_model


def load_weights(model: LanguageModel, path: Path, display_path: Path | None = None) -> None:
    """Loads the weights in `path` into `model`. The file's layer configuration is never deserialized or executed.

    If `path` is a copy, errors name `display_path`, the original.
    """
    if not path.is_file():
        raise UsageError(f"{path} does not exist: it is written after the first epoch. Resume training to create it.")
    export_model = LanguageModel(model.vocab_size, model.architecture, for_export=True)
    keras_model = _build_keras_model(export_model)
    try:
        # Keras reports some missing weights only as warnings.
        with _warning_filters_lock, warnings.catch_warnings():
            warnings.filterwarnings("error", category=UserWarning, module=r"keras\.")
            keras_model.load_weights(path)
        weights_by_name = {parameter.name: parameter.variable.numpy() for parameter in export_model.parameters}
        for name in _get_cifg_parameter_names(model):
            weights_by_name[name] = remove_input_gate(weights_by_name[name])
    except Exception as error:  # zipfile, h5py and Keras raise different exception types.
        reason = str(error).strip().split("\n")[0]
        raise UsageError(
            f"{display_path or path} is corrupt, or does not match config.json and vocab.txt ({reason}). "
            "Run the training command again to rewrite it from the checkpoints."
        ) from None
    model.set_parameters([weights_by_name[parameter.name] for parameter in model.parameters])


def _get_cifg_parameter_names(model: LanguageModel) -> list[str]:
    layers = [layer for layer in model.recurrent_layers if isinstance(layer, CifgLayer)]
    return [f"{layer.name}/{weight.name}" for layer in layers for weight in layer.weights]


def _build_keras_model(export_model: LanguageModel) -> keras.Model:
    """Wraps the layers of `export_model` in a Functional or Sequential model from ids [1, T] to logits [1, T, V]."""
    if export_model.gate or export_model.tails:
        return keras.Model(export_model.symbolic_ids, export_model.symbolic_logits)
    return keras.Sequential([export_model.symbolic_ids, *export_model.layers])
