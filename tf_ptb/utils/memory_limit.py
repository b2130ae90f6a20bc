"""Checks an allocation against the memory limit of the machine or container."""

import contextlib
from pathlib import Path

import psutil

from tf_ptb.errors import UsageError

_BYTES_PER_GB = 1e9
_PROC_CGROUP_FILE = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
# By the controller list in /proc/self/cgroup, which is empty for cgroup v2 and "memory" for v1.
_CGROUP_LIMIT_FILENAMES = {"": "memory.max", "memory": "memory.limit_in_bytes"}


def require_memory(additional_bytes: int, hint: str) -> None:
    """Raises UsageError, ending in `hint`, if the process cannot grow by `additional_bytes`."""
    required_bytes = psutil.Process().memory_full_info().uss + additional_bytes
    # psutil reports the host's RAM and ignores container limits.
    limit_bytes = min([psutil.virtual_memory().total, *_read_cgroup_limits()])
    if required_bytes > limit_bytes:
        raise UsageError(
            f"The model requires at least {required_bytes / _BYTES_PER_GB:,.1f} GB of memory, "
            f"but the limit is {limit_bytes / _BYTES_PER_GB:,.1f} GB. {hint}"
        )


def _read_cgroup_limits() -> list[int]:
    """Returns the memory limits, in bytes, of this process's cgroups (v1 or v2) and their ancestors."""
    if not _PROC_CGROUP_FILE.exists():
        return []
    limits = []
    for line in _PROC_CGROUP_FILE.read_text().splitlines():
        _, controllers, cgroup_path = line.split(":", 2)
        if controllers not in _CGROUP_LIMIT_FILENAMES:
            continue
        cgroup_directory = Path(cgroup_path.lstrip("/"))
        for directory in (cgroup_directory, *cgroup_directory.parents):
            limit_path = _CGROUP_ROOT / controllers / directory / _CGROUP_LIMIT_FILENAMES[controllers]
            with contextlib.suppress(OSError, ValueError):  # The file is missing, or contains "max" (no limit).
                limits.append(int(limit_path.read_text()))
    return limits
