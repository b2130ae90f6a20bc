"""Joins the worker processes in TF_CONFIG into a cluster, and exchanges messages and weights among them."""

import contextlib
import json
import os
import signal
import socket
import time
import urllib.parse
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tf_ptb.config import Config, field_specs
from tf_ptb.errors import Diverged, Interrupted, UsageError, WorkerLost
from tf_ptb.training import signals
from tf_ptb.training.loop import TrainingLoop
from tf_ptb.utils import tensorflow_setup

_RETRY_INTERVAL_SECONDS = 0.2
_INT32_BYTES = 4
_CONNECTION_ERRORS = (
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
    tf.errors.InternalError,
    tf.errors.UnavailableError,
    tf.errors.UnknownError,
)


class Cluster:
    """This process's connection to the others. Every method is a collective, so all workers must reach it."""

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self.strategy = strategy
        self.is_chief = strategy.extended.should_checkpoint

        def gather_rows(row: tf.Tensor) -> tf.Tensor:
            return strategy.gather(strategy.run(tf.identity, (row,)), axis=0)

        self._all_gather = tf.function(gather_rows, [tf.TensorSpec([1, None], tf.int32)], autograph=False)

    def broadcast_message(self, message: Any) -> None:
        """Sends a JSON value from the chief. Each other worker calls `receive_message`."""
        self._all_gather_json({"message": message})

    def receive_message(self) -> Any:
        return self._all_gather_json({})[0]["message"]

    def check_workers_agree(self, config: Config, precision: str, checksums: dict[str, str]) -> None:
        """Raises UsageError on every worker if their configurations, matmul dtypes or corpora differ."""
        specs = field_specs.get_field_specs(config)
        local_values = {f"--{name}": getattr(config, name) for name, (_, spec) in specs.items() if not spec.per_worker}
        local_values |= {"--precision": precision, "the corpus": checksums}
        all_values = self._all_gather_json(local_values)
        mismatches = [
            name for name, value in local_values.items() if any(values.get(name) != value for values in all_values)
        ]
        if mismatches:
            self.wait_for_exit_barrier()
            raise UsageError(f"The workers differ in {', '.join(mismatches)}. Pass the same flags and corpus to all.")

    def synchronize_training_state(self, loop: TrainingLoop, step: int = 0) -> int:
        """Copies the chief's variables to all workers, which need no shared file system. Returns the chief's `step`."""
        step = self._all_gather_json({"step": step})[0]["step"]
        weights = [parameter.variable for parameter in loop.model.parameters]
        variables = [*weights, loop.model.state.value, *loop.optimizer.slots]

        def select_chief_values(values: list[tf.Tensor]) -> list[tf.Tensor]:
            context = tf.distribute.get_replica_context()
            is_chief = context.replica_id_in_sync_group == 0
            return context.all_reduce("sum", [tf.where(is_chief, value, 0.0) for value in values])

        def assign_chief_values() -> None:
            local_values = [tf.convert_to_tensor(variable) for variable in variables]
            per_replica_values = self.strategy.run(select_chief_values, (local_values,))
            chief_values = self.strategy.experimental_local_results(per_replica_values)[0]
            for variable, value in zip(variables, chief_values, strict=True):
                variable.assign(value)

        tf.function(assign_chief_values, autograph=False)()
        return step

    @contextlib.contextmanager
    def broadcast_failures(self) -> Iterator[None]:
        """Sends an error in local work to the other workers, which would otherwise wait for the next message."""
        try:
            yield
        except (UsageError, Diverged, Interrupted, OSError) as error:
            with contextlib.suppress(WorkerLost, *_CONNECTION_ERRORS):
                self._all_gather_json({"failure": str(error)})
            raise

    def wait_for_exit_barrier(self) -> None:
        """Runs an empty all-gather as an exit barrier, so that an early exit cannot drop the last real message."""
        with contextlib.suppress(*_CONNECTION_ERRORS):
            self._all_gather([[0]])

    def _all_gather_json(self, message: dict[str, Any]) -> list[Any]:
        """Returns every worker's `message`, the chief's first. Raises WorkerLost if one reports a failure."""
        payload = json.dumps(message).encode()
        int32_count = int(np.max(self._all_gather([[len(payload) // _INT32_BYTES + 1]])))
        padded_payload = np.frombuffer(payload.ljust(_INT32_BYTES * int32_count), np.int32)
        messages = [json.loads(row.tobytes()) for row in self._all_gather(padded_payload[None]).numpy()]
        failures = [message["failure"] for message in messages if "failure" in message]
        if failures:
            self.wait_for_exit_barrier()
            role = "The chief" if "failure" in messages[0] else "A worker"
            raise WorkerLost(f"{role} stopped ({failures[0].rstrip('.')})")
        return messages


@contextlib.contextmanager
def join_cluster() -> Iterator[Cluster]:
    """Waits for all workers in TF_CONFIG, and converts later connection errors to WorkerLost."""
    with signals.use_default_signal_handlers():
        cluster = Cluster(_create_multi_worker_strategy())
        tensorflow_setup.trigger_onednn_warning()
        try:
            yield cluster
        except _CONNECTION_ERRORS as error:
            raise WorkerLost("Another worker stopped or is unreachable") from error


def count_workers() -> int:
    """Returns the number of workers in TF_CONFIG, or 1 if it is unset."""
    if not os.environ.get("TF_CONFIG"):
        return 1
    try:
        resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
        jobs = resolver.cluster_spec().as_dict()
        if set(jobs) - {"chief", "worker"}:
            raise ValueError(f"cluster job names must be 'chief' or 'worker', got {', '.join(jobs)}")
        if jobs and resolver.task_id not in range(len(jobs[resolver.task_type])):
            raise ValueError(f"task index {resolver.task_id} must be below {len(jobs[resolver.task_type])}")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(
            f"TF_CONFIG is invalid ({error!r}). It should look like "
            '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}.'
        ) from None
    return max(sum(map(len, jobs.values())), 1)


def _create_multi_worker_strategy() -> tf.distribute.Strategy:
    try:
        _wait_for_startup_barrier()
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
    except RuntimeError as error:
        raise UsageError(f"With TF_CONFIG, training must be a process's first use of TensorFlow ({error})") from None
    except (OSError, ValueError, tf.errors.OpError) as error:
        raise UsageError(f"Cannot join the workers in TF_CONFIG ({error}). Check their addresses.") from None
    # TensorFlow installs a SIGTERM handler that only logs the signal.
    signals.install_signal_handler([signal.SIGTERM], signal.SIG_DFL)
    return strategy


def _wait_for_startup_barrier() -> None:
    """Blocks until all workers have connected to the chief's port. TensorFlow's own barrier would ignore SIGTERM."""
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    jobs = resolver.cluster_spec().as_dict()
    chief_job = "chief" if "chief" in jobs else "worker"
    address = urllib.parse.urlsplit(f"//{jobs[chief_job][0]}")
    if resolver.task_type == chief_job and resolver.task_id == 0:
        has_ipv6 = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if has_ipv6 else socket.AF_INET
        with socket.create_server(("", address.port), family=family, dualstack_ipv6=has_ipv6) as server:
            connections = [server.accept()[0] for _ in range(count_workers() - 1)]
        for connection in connections:
            connection.close()
        return
    while True:
        with contextlib.suppress(OSError), socket.create_connection((address.hostname, address.port or 0)) as chief:
            chief.recv(1)  # Returns when the chief closes the connection.
            return
        time.sleep(_RETRY_INTERVAL_SECONDS)
