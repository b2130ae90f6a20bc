"""Stores inference graphs under a key that is derived from model.keras, so that a stale one is never found."""

import contextlib
import hashlib
import io
from pathlib import Path

from tf_ptb.config import Architecture
from tf_ptb.inference.session import CorruptGraphError, GraphFiles, Session
from tf_ptb.utils import atomic, memory_limit

# Increment this when the graph's inputs, outputs or meaning change. Existing runs are then converted again.
GRAPH_VERSION = 1
_KEY_LENGTH = 32
# The file's bytes, ONNX Runtime's copy, and its prepacked matrices.
_MEMORY_PER_WEIGHT_BYTE = 3


def compute_graph_key(keras_file: io.BufferedIOBase, architecture: Architecture, vocab_size: int) -> str:
    digest = hashlib.file_digest(keras_file, "sha256")
    digest.update(repr((GRAPH_VERSION, Architecture.from_config(architecture), vocab_size)).encode())
    return digest.hexdigest()[:_KEY_LENGTH]


def read_graph_files(graph_path: Path, weights_path: Path) -> GraphFiles:
    required_bytes = _MEMORY_PER_WEIGHT_BYTE * weights_path.stat().st_size
    memory_limit.require_memory(required_bytes, "Use a larger machine.")
    return GraphFiles(graph_path.read_bytes(), weights_path.read_bytes())


def open_graph(directory: Path, key: str) -> Session | None:
    """Returns None if the graph is missing or corrupt."""
    try:
        return Session(read_graph_files(directory / f"{key}.onnx", directory / f"{key}.weights"))
    except OSError, CorruptGraphError:
        return None


def write_graph(directory: Path, key: str, files: GraphFiles) -> None:
    for suffix, data in {"weights": files.weights, "onnx": files.graph}.items():
        with atomic.write_file_atomically(directory / f"{key}.{suffix}") as temp_path:
            temp_path.write_bytes(data)


def remove_other_graphs(directory: Path, key: str, spare_count: int = 0) -> None:
    """Removes the graphs other than `key`, except for the `spare_count` newest. Files with other names stay."""
    with contextlib.suppress(OSError):  # Another process may be removing them too.
        paths = [path for path in directory.glob(f"{'[0-9a-f]' * _KEY_LENGTH}.weights") if path.stem != key]
        for path in sorted(paths, key=lambda path: -path.stat().st_mtime)[spare_count:]:
            path.with_suffix(".onnx").unlink(missing_ok=True)
            path.unlink()
