"""Writes and reads a run's model.keras, together with the inference graph that is derived from it."""

import hashlib
import io
import shutil
import tempfile
import warnings
from pathlib import Path

from tf_ptb.config import Config
from tf_ptb.errors import UsageError
from tf_ptb.export import ownership, verification
from tf_ptb.export.onnx.inference_graph import build_inference_graph
from tf_ptb.inference import graph_store, manifest
from tf_ptb.inference.session import GraphFiles, Session
from tf_ptb.model import LanguageModel, keras_file, memory
from tf_ptb.run_directory import RunDirectory
from tf_ptb.utils import atomic


def save_model_and_graph(model: LanguageModel, run_directory: RunDirectory) -> None:
    """Replaces model.keras only after its graph is stored, so a crash at any point leaves a matching pair."""
    export_model = keras_file.build_export_model(model)
    with atomic.write_file_atomically(run_directory.keras_model) as temp_path:
        keras_file.save_model(export_model, temp_path)
        with temp_path.open("rb") as file:
            key = graph_store.compute_graph_key(file, model.architecture, model.vocab_size)
        try:
            graph_store.write_graph(run_directory.graphs, key, convert_model(model, export_model))
        except UsageError as error:
            # This must not end the training. `load` converts again.
            warnings.warn(f"The inference graph was not stored: {error}", RuntimeWarning, stacklevel=1)
    graph_store.remove_other_graphs(run_directory.graphs, key)


def convert_model(model: LanguageModel, export_model: LanguageModel | None = None) -> GraphFiles:
    """Returns the verified inference graph of `model`. Pass its `export_model` if that is already built."""
    files = build_inference_graph(export_model or keras_file.build_export_model(model))
    verification.verify_inference_graph(model, Session(files))
    return files


def load_keras_model(file: io.BufferedIOBase, path: Path, config: Config, vocab_size: int) -> LanguageModel:
    """Returns the model in the open `file`, which errors call `path`. That path may since have been replaced."""
    memory.require_memory_to_load(config, vocab_size)
    model = LanguageModel(vocab_size, config, config, config.batch_size)
    with tempfile.TemporaryDirectory() as temp_directory:
        # Keras reads only from a path.
        copy_path = Path(temp_directory, path.name)
        file.seek(0)
        with copy_path.open("wb") as copy:
            shutil.copyfileobj(file, copy)
        keras_file.load_weights(model, copy_path, display_path=path)
    return model


def compute_weights_digest(model: LanguageModel) -> str:
    digest = hashlib.sha256()
    for weights in model.get_parameters():
        digest.update(weights.tobytes())
    return digest.hexdigest()


def find_stale_exports(model: LanguageModel, run_directory: RunDirectory) -> list[str]:
    """Returns the formats of the ONNX and LiteRT exports in the run that do not record the weights of `model`."""
    return [
        export_format
        for export_format in ("onnx", "litert")
        if ownership.is_tf_ptb_export(run_directory.path / export_format, export_format)
        and manifest.read_weights_digest(run_directory.path / export_format) != compute_weights_digest(model)
    ]
