"""Locates the cache directory for the Penn Treebank and tokenized corpora."""

import functools
import os
import tempfile
from collections.abc import Callable
from pathlib import Path


def get_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tf_ptb")


def run_with_cache_directory[Result](operation: Callable[[Path], Result]) -> Result:
    """Calls `operation` with the cache directory.

    If that raises OSError, as on a read-only or full disk, retries with a temporary directory that is deleted at exit.
    """
    try:
        return operation(get_cache_directory())
    except OSError:
        return operation(Path(_get_fallback_directory().name))


@functools.cache
def _get_fallback_directory() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
