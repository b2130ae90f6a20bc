"""Imports TensorFlow without its routine start-up logs, and translates its resource errors."""

import contextlib
import logging
import os
import platform
import re
import subprocess
import sys
import threading
import traceback
from collections.abc import Iterator

from tf_ptb.errors import UsageError

_STDERR_DESCRIPTOR = 2
_X86_MACHINES = ("x86_64", "AMD64")
_SUPPRESSED_LOG_PATTERN = (
    r"I\d{4} "
    r"|WARNING: All log messages before absl::InitializeLog"
    r"|To enable the following instructions"
    r"|.*oneDNN supports DT_INT32 only"
    # A missing NVIDIA driver (error 303) or GPU is not an error.
    r"|.*failed call to cuInit: .*(\(303\)|NO_DEVICE)"
    # Logs of LiteRT's converter and interpreter.
    r"|.*serializing table_initializer|Type is unsupported, or the types|'NoneType' object has no attribute 'name'"
    r"|.*tf_tfl_flatbuffer_helpers.*Ignored|INFO: "
    r"|=== Source Location Trace|.*cuda_status\.cc:\d+$|\s*$"
)
_LOG_FILTER_SCRIPT = (
    "import re, sys; sys.stdout.buffer.writelines("
    f"line for line in sys.stdin.buffer if not re.match({_SUPPRESSED_LOG_PATTERN.encode()!r}, line))"
)
# Redirections of stderr must end in reverse order, or a filter process never gets its end of file.
_stderr_lock = threading.RLock()


def set_environment_defaults() -> None:
    """Sets the variables that the user has not set. Call it before TensorFlow is imported."""
    # By default TensorFlow reserves all memory on every GPU. It reads this variable when it first uses a GPU.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    # By default XLA uses half of each AVX-512 register. It reads this variable at its first compilation.
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_prefer_vector_width=512")
    # By default TensorFlow disables oneDNN on many x86 CPUs, such as those with only AVX2, where it is faster.
    if platform.machine() in _X86_MACHINES:
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")


def import_tensorflow() -> None:
    """Imports TensorFlow and Keras, and filters their routine log messages out of stderr."""
    logging.getLogger("tensorflow").addFilter(_should_emit_log_record)
    set_environment_defaults()
    ensure_stderr()
    if "keras" not in sys.modules:
        # The log level cannot replace the filter: some messages precede it, and a higher level would hide real errors.
        log_level = os.environ.get("TF_CPP_MIN_LOG_LEVEL", "1")
        with _override_environment(TF_CPP_MIN_LOG_LEVEL=log_level, KERAS_BACKEND="tensorflow"), filter_stderr():
            import keras  # noqa: F401
            import tensorflow as tf

            tf.config.list_physical_devices()
            # A worker can join its cluster only before the first op runs.
            if not os.environ.get("TF_CONFIG"):
                trigger_onednn_warning()
    backend = sys.modules["keras"].config.backend()
    if backend != "tensorflow":
        raise UsageError(
            f"The Keras backend is {backend}, but tf_ptb requires tensorflow. "
            "Set KERAS_BACKEND=tensorflow before importing Keras."
        )


def ensure_stderr() -> None:
    """Opens the null device as stderr if stderr is closed.

    Otherwise the next file to be opened would get file descriptor 2, and TensorFlow would write its logs into it.
    """
    if sys.stderr is None:
        os.dup2(os.open(os.devnull, os.O_WRONLY), _STDERR_DESCRIPTOR)
        sys.stderr = os.fdopen(_STDERR_DESCRIPTOR, "w", closefd=False)


def trigger_onednn_warning() -> None:
    """Triggers oneDNN's one-time int32 warning while stderr is filtered.

    The warning is logged at error level, but only reports that integer ops fall back to Eigen.
    """
    import tensorflow as tf

    with filter_stderr():
        tf.function(lambda ids: tf.transpose(ids), autograph=False)(tf.zeros([2, 2], tf.int32))


@contextlib.contextmanager
def translate_resource_errors(memory_hint: str) -> Iterator[None]:
    """Re-raises TensorFlow's resource errors, and MemoryError, as errors that the commands report.

    Raises:
        UsageError: Out of memory. The message ends with `memory_hint`.
        OSError: The disk is full, a file size limit is exceeded, or a directory is read-only.
    """
    from tensorflow import errors

    try:
        yield
    except (MemoryError, errors.ResourceExhaustedError, errors.OutOfRangeError, errors.PermissionDeniedError) as error:
        # TensorFlow raises the same exception class for disk and memory exhaustion, so check the message.
        if isinstance(error, MemoryError) or re.search("OOM|(?i:out of memory|allocat)", error.message):
            raise UsageError(f"Out of memory. {memory_hint}") from error
        raise OSError(error.message) from error


def _should_emit_log_record(record: logging.LogRecord) -> bool:
    """Returns False for a routine record that tf_ptb triggered, and True for any other record.

    Each model traces its functions once, which TensorFlow misreports as retracing from the fifth model in a process.
    A SavedModel's assets are written to a temporary directory, whose path is of no use.
    """
    if not re.search("triggered tf.function retracing|^Assets written", str(record.msg)):
        return True
    caller_modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return not any(module_name.startswith("tf_ptb.") for module_name in caller_modules)


@contextlib.contextmanager
def _override_environment(**variables: str) -> Iterator[None]:
    """Sets environment variables, and restores their previous state on exit."""
    previous_values = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(previous_values)


@contextlib.contextmanager
def filter_stderr() -> Iterator[None]:
    """Filters routine log messages out of file descriptor 2, where TensorFlow's C++ code writes.

    The filter runs in a subprocess, so that the message of a fatal error is still printed after this process aborts.
    """
    command_line = [sys.executable, "-I", "-S", "-c", _LOG_FILTER_SCRIPT]
    with (
        _stderr_lock,
        subprocess.Popen(
            command_line, stdin=subprocess.PIPE, stdout=_STDERR_DESCRIPTOR, start_new_session=True
        ) as filter_process,
    ):
        assert filter_process.stdin
        original_descriptor = os.dup(_STDERR_DESCRIPTOR)
        os.dup2(filter_process.stdin.fileno(), _STDERR_DESCRIPTOR)
        try:
            yield
        finally:
            os.dup2(original_descriptor, _STDERR_DESCRIPTOR)
            os.close(original_descriptor)
