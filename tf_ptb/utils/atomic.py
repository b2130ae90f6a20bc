"""Atomic writes: write to a temporary path, then rename, so that a crash or a full disk leaves the old files intact."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

TEMP_PREFIX = ".tf_ptb-"
# Entries that file managers and file systems create.
_SYSTEM_ENTRY_NAMES = {".DS_Store", "Thumbs.db", "desktop.ini", "lost+found"}


@contextlib.contextmanager
def write_file_atomically(target: Path) -> Iterator[Path]:
    """Yields a temporary path to write a file to, and renames it to `target` on success."""
    with _create_temp_path(target.parent, target.name) as temp_path:
        yield temp_path
        _sync_file(temp_path)
        temp_path.replace(target)


@contextlib.contextmanager
def write_directory_atomically(directory: Path) -> Iterator[Path]:
    """Yields a temporary directory to write files to, and moves them into `directory` on success.

    A new `directory` is created by one atomic rename. An existing one may be a mount point or a shell's working
    directory, so it is updated file by file: files with the same relative path are replaced, and others are preserved.
    """
    import filelock  # Imported lazily: the import is slow, and --help does not need it.

    temp_parent = directory if directory.is_dir() else directory.parent
    with _create_temp_path(temp_parent, "staging") as temp_directory:
        temp_directory.mkdir()
        yield temp_directory
        # Sort by depth, so that each directory precedes its contents.
        temp_paths = sorted(temp_directory.rglob("*"), key=lambda path: len(path.parts))
        for temp_path in filter(Path.is_file, temp_paths):
            _sync_file(temp_path)
        if not directory.exists():
            with contextlib.suppress(OSError):  # A concurrent writer may have created `directory` since the check.
                temp_directory.rename(directory)
                return
        with filelock.FileLock(directory / f"{TEMP_PREFIX}lock"):
            for temp_path in temp_paths:
                target = directory / temp_path.relative_to(temp_directory)
                if temp_path.is_dir():
                    target.mkdir(exist_ok=True)
                else:
                    temp_path.replace(target)


def write_text(target: Path, text: str) -> None:
    """Writes `text` to `target` atomically, as UTF-8 and without newline translation."""
    with write_file_atomically(target) as temp_path:
        temp_path.write_bytes(text.encode("utf-8"))


def remove_temp_files(directory: Path) -> None:
    """Removes the temporary files of killed processes. The caller must be the only writer in `directory`."""
    for temp_path in directory.glob(f"{TEMP_PREFIX}*"):
        shutil.rmtree(temp_path, ignore_errors=True)


def list_entry_names(directory: Path) -> set[str]:
    """Returns the names of the entries in `directory`, excluding temporary files and system entries."""
    if not directory.is_dir():
        return set()
    names = {path.name for path in directory.iterdir()}
    return {name for name in names - _SYSTEM_ENTRY_NAMES if not name.startswith(TEMP_PREFIX)}


@contextlib.contextmanager
def _create_temp_path(parent: Path, name: str) -> Iterator[Path]:
    """Yields the path `name` inside a new temporary directory under `parent`, which is removed on exit."""
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=TEMP_PREFIX, dir=parent, ignore_cleanup_errors=True) as temp_directory:
        yield Path(temp_directory, name)


def _sync_file(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())
