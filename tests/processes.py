"""Runs commands in processes forked from a server that has imported TensorFlow, which saves seconds per command."""

import multiprocessing
import os
import resource
import runpy
import sys
import tempfile
import time
from pathlib import Path

_FORKSERVER_CONTEXT = multiprocessing.get_context("forkserver")
_FORKSERVER_CONTEXT.set_forkserver_preload(["tensorflow", "keras"])
_TIMEOUT_SECONDS = 300
_POLL_INTERVAL_SECONDS = 0.005
_FILE_DESCRIPTORS = {"stdout": 1, "stderr": 2}


class ForkedProcess:
    """A command that runs in a forked process. Exiting the context kills the process.

    Args:
        command_line: The arguments `python -m MODULE ...`, as a list.
        environment: Additional environment variables.
        initializer: A function to call in the child process before the module runs.
        resource_limits: Limits by the lowercase suffix of their `resource.RLIMIT_*` name, such as `fsize`.
    """

    def __init__(self, command_line, environment=None, initializer=None, **resource_limits):
        self._output_directory = tempfile.TemporaryDirectory()
        argv = command_line[2:]  # Without `python -m`.
        child_environment = dict(os.environ) | (environment or {})
        self._process = _FORKSERVER_CONTEXT.Process(
            target=_run_module,
            args=(argv, self._output_directory.name, child_environment, initializer, resource_limits),
        )
        self._process.start()

    def __enter__(self):
        return self

    def __exit__(self, *exception_info):
        self._process.kill()
        self._process.join()
        self._output_directory.cleanup()

    @property
    def stdout(self):
        return self._read_output("stdout")

    @property
    def stderr(self):
        return self._read_output("stderr")

    def send_signal(self, signal_number):
        os.kill(self._process.pid, signal_number)

    def wait(self, timeout=_TIMEOUT_SECONDS):
        """Returns the exit code, or None if the process is still running after `timeout` seconds."""
        self._process.join(timeout)
        return self._process.exitcode

    def wait_until(self, condition):
        """Polls until `condition()` is true. Fails if the process exits or the timeout expires first."""
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while not condition():
            assert self.wait(_POLL_INTERVAL_SECONDS) is None, self.stderr
            assert time.monotonic() < deadline, self.stderr

    def _read_output(self, stream_name):
        path = Path(self._output_directory.name, stream_name)
        return path.read_text(encoding="utf-8", errors="replace") if path.exists() else ""


def _run_module(argv, output_directory, environment, initializer, resource_limits):
    """Sets up the child process, and runs the module `argv[0]` as `__main__`."""
    os.environ.clear()
    os.environ.update(environment)
    for stream_name, descriptor in _FILE_DESCRIPTORS.items():
        os.dup2(os.open(Path(output_directory, stream_name), os.O_WRONLY | os.O_CREAT), descriptor)
    for name, limit in resource_limits.items():
        resource.setrlimit(getattr(resource, f"RLIMIT_{name.upper()}"), (limit, limit))
    if initializer:
        initializer()
    sys.argv = argv
    runpy.run_module(argv[0], run_name="__main__")
