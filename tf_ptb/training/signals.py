"""Handling of SIGINT (Ctrl-C), SIGTERM and SIGHUP during training."""

import contextlib
import signal
import threading
from collections.abc import Iterable, Iterator
from typing import Any

_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


@contextlib.contextmanager
def defer_stop_signals() -> Iterator[list[int]]:
    """Yields a list that collects the stop signals received, so that training can stop between steps."""
    received_signals: list[int] = []
    with _handle_stop_signals(lambda signal_number, _: received_signals.append(signal_number)):
        yield received_signals


def use_default_signal_handlers() -> contextlib.AbstractContextManager[None]:
    """Temporarily sets the stop signals to SIG_DFL, for workers: they block in C++, where no Python handler runs."""
    return _handle_stop_signals(signal.SIG_DFL)


def install_signal_handler(signal_numbers: Iterable[int], handler: Any) -> dict[int, Any]:
    """Installs `handler` for `signal_numbers` and returns the previous handlers.

    Skips signals that are ignored (as under nohup) or handled outside Python. Does nothing outside the main thread.
    """
    if threading.current_thread() is not threading.main_thread():
        return {}
    previous_handlers = {}
    for signal_number in signal_numbers:
        if signal.getsignal(signal_number) not in (signal.SIG_IGN, None):
            previous_handlers[signal_number] = signal.signal(signal_number, handler)
    return previous_handlers


@contextlib.contextmanager
def _handle_stop_signals(handler: Any) -> Iterator[None]:
    previous_handlers = install_signal_handler(_STOP_SIGNALS, handler)
    try:
        yield
    finally:
        for signal_number, previous_handler in previous_handlers.items():
            signal.signal(signal_number, previous_handler)
