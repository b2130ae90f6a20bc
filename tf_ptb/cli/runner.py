"""The entry point of every command: runs it, and maps exceptions to messages and exit codes."""

import atexit
import contextlib
import gc
import io
import os
import signal
import sys
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from tf_ptb.cli.command import Command
from tf_ptb.config import DEFAULT_ENCODING, TEXT_FIELD_HELP, UTTERANCE_IDS_HELP
from tf_ptb.config.field_specs import FieldSpec, FieldSpecs
from tf_ptb.errors import Diverged, InputWarning, Interrupted, UsageError, WorkerLost
from tf_ptb.utils import paths, tensorflow_setup, terminal

if TYPE_CHECKING:
    from tf_ptb.inference.trained_model import TrainedModel

INPUT_FLAGS: FieldSpecs = {
    "encoding": (str, FieldSpec("The character encoding of FILE.", DEFAULT_ENCODING)),
    "text_field": (str, FieldSpec(TEXT_FIELD_HELP, None)),
    "utterance_ids": (bool, FieldSpec(UTTERANCE_IDS_HELP, False)),
}
PROMPT_FLAGS: FieldSpecs = {"prompt": (str, FieldSpec("The text to condition on; empty for the start of a line.", ""))}
TEXT_OR_JSON = FieldSpec("The output format.", "text", ("text", "json"))
PROMPT_USAGE = "{program} {run} --prompt={text}"

HELP_FLAGS = {"-h", "-help", "--help", "--helpfull", "--helpshort"}
_GC_THRESHOLD = 100_000

_EXIT_FAILURE = 1
EXIT_USAGE_ERROR = 2
_EXIT_SIGNAL_BASE = 128  # By shell convention, the exit code after a signal is this plus the signal number.
_SIGPIPE = 13  # Windows has no signal.SIGPIPE.


def run_command(command: Command, argv: list[str] | None = None, program: str | None = None) -> NoReturn:
    """Runs `command` with `argv`, by default the process's arguments, and exits. Messages call it `program`."""
    argv = sys.argv[1:] if argv is None else argv
    program = program or f"python -m tf_ptb.{command.name}"
    tensorflow_setup.ensure_stderr()
    # Importing and tracing allocate a million long-lived objects. Garbage collection would scan them for nearly 1 s.
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    try:
        if HELP_FLAGS.intersection(argv):
            print(command.format_help(program))
        else:
            arguments, overrides = command.parse_arguments(program, argv)
            with _print_input_warnings():
                command.main(*arguments, **overrides)
        sys.stdout.flush()
    except UsageError as error:
        _exit_with_message(EXIT_USAGE_ERROR, f"error: {error}")
    except (Diverged, WorkerLost) as error:
        _exit_with_message(_EXIT_FAILURE, f"error: {error}")
    except Interrupted as interrupt:
        resume_command = f"{program} --save_path={paths.quote_for_shell(interrupt.save_path)}"
        _exit_with_message(_EXIT_SIGNAL_BASE + interrupt.signal_number, f"{interrupt} To resume:\n  {resume_command}")
    except KeyboardInterrupt:
        _exit_with_message(_EXIT_SIGNAL_BASE + signal.SIGINT, "Interrupted.")
    except BrokenPipeError:
        # The downstream process, such as `head`, closed the pipe.
        _redirect_output_to_devnull()
        sys.exit(_EXIT_SIGNAL_BASE + _SIGPIPE)
    except OSError as error:
        hint = "Check the path, its permissions and the free space on the disk, then retry."
        _exit_with_message(EXIT_USAGE_ERROR, f"error: {error}. {hint}")
    sys.exit(0)


def report_unknown_tokens(model: TrainedModel, prompt: str) -> None:
    """Prints the out-of-vocabulary words and characters of `prompt` to stderr."""
    tokens_by_fallback = {"<unk>": model.unknown_words(prompt), "bytes": model.unfamiliar_characters(prompt)}
    for fallback, tokens in tokens_by_fallback.items():
        if tokens:
            print(f"Out of vocabulary, encoded as {fallback}: {' '.join(tokens)}", file=sys.stderr)


def print_text(text: str) -> None:
    """Prints generated text. A terminal gets control characters as escapes, and a pipe or file gets them unchanged."""
    print(terminal.escape_controls(text) if sys.stdout.isatty() else text)


@contextlib.contextmanager
def _print_input_warnings() -> Iterator[None]:
    """Prints each distinct InputWarning as a plain message, without the source location that Python adds."""
    with warnings.catch_warnings(action="default", category=InputWarning):
        show_other_warning = warnings.showwarning

        def show_warning(message: Warning | str, category: type[Warning], *details: Any) -> None:
            if category is InputWarning:
                print(f"warning: {message}", file=sys.stderr)
            else:
                show_other_warning(message, category, *details)

        warnings.showwarning = show_warning  # type: ignore[assignment]
        yield


def _exit_with_message(exit_code: int, message: str) -> NoReturn:
    try:
        print(message, file=sys.stderr)
    except OSError:  # The terminal or pipe is closed.
        _redirect_output_to_devnull()
    sys.exit(exit_code)


def _redirect_output_to_devnull() -> None:
    """Discards stdout and stderr, so that Python's flush at shutdown cannot fail and change the exit code."""
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
