"""Recognizes tf_ptb's exports, so that exporting never overwrites another program's files."""

from pathlib import Path

from google.protobuf.message import DecodeError
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from tf_ptb.errors import UsageError
from tf_ptb.inference.manifest import ONNX_FILE_NAME
from tf_ptb.utils import atomic

MODEL_FILE_NAMES = {"saved_model": "saved_model.pb", "onnx": ONNX_FILE_NAME, "litert": "model.tflite"}
# Every ONNX or LiteRT file that tf_ptb writes contains this marker, and every SavedModel has these signatures.
EXPORT_MARKER = "tf_ptb"
_IDENTIFYING_SIGNATURE_KEYS = {"initial_state", "step", "predict_with", "generate_with"}


def check_output_directory(output_directory: Path, export_format: str) -> None:
    """Raises UsageError unless `output_directory` is new, empty or a previous export in `export_format`."""
    has_files = output_directory.is_file() or atomic.list_entry_names(output_directory)
    if has_files and not is_tf_ptb_export(output_directory, export_format):
        raise UsageError(
            f"The output path {output_directory} contains other files and is not a tf_ptb {export_format} export. "
            "Move the files, or choose another output directory."
        )


def is_tf_ptb_export(directory: Path, export_format: str) -> bool:
    model_path = directory / MODEL_FILE_NAMES[export_format]
    if not model_path.is_file():
        return False
    if export_format != "saved_model":
        return EXPORT_MARKER.encode() in model_path.read_bytes()
    try:
        meta_graphs = SavedModel.FromString(model_path.read_bytes()).meta_graphs
    except DecodeError:
        return False
    return any(set(meta_graph.signature_def) >= _IDENTIFYING_SIGNATURE_KEYS for meta_graph in meta_graphs)
