"""Runs the model's inference graph on ONNX Runtime. No other module of the package imports that library."""

import ctypes
import json
import os
import weakref
import zlib
from typing import Any, NamedTuple

import numpy as np

# ONNX Runtime reads this as it is imported, and otherwise sends telemetry with a persistent device id.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

WEIGHTS_LOCATION = "model.onnx"  # The name under which a graph refers to its external weights.
CHECKSUM_KEY = "weights_crc32"
# JSON: the shape, dtype and offset in the weights of each array whose product is the embedding matrix.
EMBEDDINGS_KEY = "embedding_factors"
_LOG_FATAL_ERRORS_ONLY = 4

_NO_IDS = np.zeros((0, 0), np.int32)
_NO_TARGETS = np.zeros((0, 2), np.int64)
_NO_ROWS = np.zeros(0, np.int64)
_sessions: weakref.WeakSet[Session] = weakref.WeakSet()


class GraphFiles(NamedTuple):
    graph: bytes
    weights: bytes


class CorruptGraphError(ValueError):
    """The graph cannot be parsed, or the weights are not the ones that it was built with."""


class ForwardOutputs(NamedTuple):
    features: np.ndarray  # [T * B, E], time-major: the inputs of the softmax.
    state: np.ndarray  # [B, S]
    target_log_probs: np.ndarray  # [M]
    log_probs: np.ndarray  # [K, V]


class Session:
    """The model's forward pass. It is thread-safe, can be pickled, and keeps working in a forked child."""

    def __init__(self, files: GraphFiles) -> None:
        self._files = files
        self._runtime: Any = None
        try:
            runtime = self._get_runtime()
        except Exception as error:  # ONNX Runtime's error classes have no common base.
            raise CorruptGraphError(str(error)) from None
        self.checksum = str(zlib.crc32(files.weights))
        if runtime.get_modelmeta().custom_metadata_map.get(CHECKSUM_KEY) != self.checksum:
            raise CorruptGraphError("the checksum of the weights is wrong")
        sizes = {tensor.name: tensor.shape[-1] for tensor in runtime.get_outputs()}
        self.state_size: int = sizes["next_state"]
        self.vocab_size: int = sizes["log_probs"]
        self._no_state = np.zeros((0, self.state_size), np.float32)
        self._no_features = np.zeros((0, sizes["output_features"]), np.float32)
        _sessions.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Session, (self._files,)

    def run_forward(
        self,
        ids: np.ndarray,
        state: np.ndarray,
        targets: np.ndarray = _NO_TARGETS,
        distribution_rows: np.ndarray = _NO_ROWS,
    ) -> ForwardOutputs:
        """Runs the recurrent layers, and the softmax only as far as `targets` and `distribution_rows` need it.

        Args:
            ids: int32 [T, B].
            state: float32 [B, S].
            targets: int64 [M, 2]: the row of the features, and the token id, of each log-probability to return.
            distribution_rows: int64 [K]: the rows of the features whose whole distribution to return.
        """
        return self._run_graph(ids, state, self._no_features, targets, distribution_rows)

    def score_features(self, features: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Returns the log-probabilities, [M], of `targets`, int64 [M, 2], given `features`, [N, E]."""
        return self._run_graph(_NO_IDS, self._no_state, features, targets, _NO_ROWS).target_log_probs

    def compute_distributions(self, features: np.ndarray) -> np.ndarray:
        """Returns the next token's log-probabilities, [N, V], given `features`, [N, E]."""
        return self._run_graph(_NO_IDS, self._no_state, features, _NO_TARGETS, np.arange(len(features))).log_probs

    def decode_step(self, ids: np.ndarray | list[int], state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the next token's log-probabilities, [B, V], and the next state, after `ids`, int [B]."""
        outputs = self.run_forward(np.asarray(ids, np.int32)[None], state, distribution_rows=np.arange(len(ids)))
        return outputs.log_probs, outputs.state

    def read_embeddings(self) -> np.ndarray:
        """Returns a copy of the input embeddings, float32 [V, E]."""
        layouts = json.loads(self._get_runtime().get_modelmeta().custom_metadata_map[EMBEDDINGS_KEY])
        embeddings = np.ones((1, 1), np.float32)
        for shape, dtype, offset in layouts:
            embeddings = embeddings * np.ndarray(shape, dtype, self._files.weights, offset)
        return embeddings

    def _run_graph(
        self, ids: np.ndarray, state: np.ndarray, features: np.ndarray, targets: np.ndarray, rows: np.ndarray
    ) -> ForwardOutputs:
        inputs = {"ids": ids, "state": state, "features": features, "targets": targets, "distribution_rows": rows}
        return ForwardOutputs(*self._get_runtime().run(None, inputs))

    def _get_runtime(self) -> onnxruntime.InferenceSession:
        if self._runtime is None:
            self._runtime = create_runtime(*self._files)
        return self._runtime


def create_runtime(graph: bytes, weights: bytes = b"") -> onnxruntime.InferenceSession:
    """Returns an ONNX Runtime session on the CPU. `weights` is the graph's external data, if it has any."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _LOG_FATAL_ERRORS_ONLY  # Other errors are raised.
    options.intra_op_num_threads = _choose_thread_count()
    # A memory pattern is cached for each input shape, and our shapes seldom repeat.
    options.enable_mem_pattern = False
    if weights:
        options.add_external_initializers_from_files_in_memory([WEIGHTS_LOCATION], [weights], [len(weights)])
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"], enable_fallback=False)


def _choose_thread_count() -> int:
    """Honours OMP_NUM_THREADS, which worker pools set, and CPU affinity. 0 means one thread per physical core."""
    requested_count = os.environ.get("OMP_NUM_THREADS", "")
    if requested_count.isdecimal():
        return int(requested_count)
    usable_count = os.process_cpu_count() or 0
    return 0 if usable_count == os.cpu_count() else usable_count


def _abandon_inherited_runtimes() -> None:
    """Makes a forked child create its own runtimes, since it inherits none of the parent's threads."""
    for session in _sessions:
        if session._runtime is not None:
            # Leak the runtime: its destructor would wait forever to join those threads.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(session._runtime))
            session._runtime = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_inherited_runtimes)
