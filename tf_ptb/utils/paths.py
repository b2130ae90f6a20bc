"""Validation, resolution and shell quoting of user-supplied paths."""

import os
import re
import shlex
from pathlib import Path

from tf_ptb.errors import UsageError

_ON_WINDOWS = os.name == "nt"
# Requires only one slash, because Path collapses "//". A one-letter scheme is a Windows drive, so it does not match.
_URL_PREFIX = re.compile(r"[A-Za-z][A-Za-z\d+.-]+:[/\\]")
_GLOB_METACHARACTER = re.compile(r"[\[\\]")
_WINDOWS_SAFE_ARGUMENT = re.compile(r"[\w\\/:.=-]+")


def to_local_path(path: str | os.PathLike[str]) -> Path:
    """Converts `path` to a Path with `~` expanded. Raises UsageError if it is empty or a URL."""
    if not os.fspath(path):
        raise UsageError("Expected a path, but got an empty string. Pass a path, or omit the flag.")
    if _URL_PREFIX.match(os.fspath(path)):
        raise UsageError(
            f"{path} is a URL, but tf_ptb supports local paths only. Copy the files, or mount their storage."
        )
    return Path(path).expanduser()


def to_absolute_path(path: str | os.PathLike[str] | None) -> str | None:
    """Resolves `path` for config.json, so that it is independent of the working directory."""
    if path is None:
        return None
    local_path = to_local_path(path)
    if local_path.is_file():
        # Do not resolve a symlink to a file: its extension may be the only indication of the file format.
        return str(local_path.parent.resolve() / local_path.name)
    return str(local_path.resolve())


def check_saved_model_path(directory: Path) -> None:
    """Raises UsageError if TensorFlow could not load a SavedModel from `directory`.

    TensorFlow treats the path of a SavedModel's variables as a glob pattern, which [ or a backslash breaks.
    """
    if match := _GLOB_METACHARACTER.search(directory.as_posix()):
        raise UsageError(
            f"TensorFlow cannot load a model from {directory}: the path contains the glob metacharacter {match[0]}. "
            "Choose another path."
        )


def quote_for_shell(argument: str) -> str:
    """Quotes `argument` for the platform's shell."""
    if not _ON_WINDOWS:
        return shlex.quote(argument)
    # Double quotes are the only quoting that both cmd.exe and PowerShell support.
    return argument if _WINDOWS_SAFE_ARGUMENT.fullmatch(argument) else f'"{argument}"'
