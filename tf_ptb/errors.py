"""User-facing exceptions. The commands print them without a traceback."""

import signal


class UsageError(ValueError):
    """An invalid setting or an unusable file. The message names it, and gives the cause and a fix."""


class Diverged(ArithmeticError):
    """The training loss diverged."""


class WorkerLost(RuntimeError):
    """A worker of a distributed run failed or is unreachable, so training cannot continue."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause}. Restart all workers to resume from the last checkpoint.")


class Interrupted(KeyboardInterrupt):
    """A signal stopped training. The run in `save_path` can be resumed from the same step."""

    def __init__(self, signal_number: int, step: int, save_path: str) -> None:
        signal_name = signal.Signals(signal_number).name
        if step:
            message = f"Stopped by {signal_name}; step {step:,} is saved."
        else:
            message = f"Stopped by {signal_name} before the first step."
        super().__init__(message)
        self.signal_number = signal_number
        self.save_path = save_path


class InputWarning(UserWarning):
    """The input is usable, but the result may not be what the user expects. The message names the cause."""
