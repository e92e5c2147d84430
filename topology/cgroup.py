"""The CPU and memory limits of this process's cgroup, v1 or v2. In a container, they are less than the host has."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

MOUNT = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
# For cgroup v2, then v1: the limit file, the usage file, and the prefix of the hierarchical totals in memory.stat.
MEMORY_FILES = (("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))


def cpu_quota() -> float | None:
    """How many cores' worth of time this process may use. None if there is no limit."""
    quotas = []
    for folder in _folders("cpu"):
        with suppress(OSError, ValueError):  # cgroup v2; "max" (no limit) raises ValueError
            quota, period = (folder / "cpu.max").read_text().split()
            quotas.append(int(quota) / int(period))
        with suppress(OSError, ValueError):  # cgroup v1; -1 (no limit) is filtered out below
            quotas.append(_read_number(folder / "cpu.cfs_quota_us") / _read_number(folder / "cpu.cfs_period_us"))
    return min((quota for quota in quotas if quota > 0), default=None)


def memory_headroom() -> int | None:
    """The bytes left below the memory limit, counting the page cache as free. None if there is no limit."""
    headrooms = []
    for folder in _folders("memory"):
        for limit_file, usage_file, prefix in MEMORY_FILES:
            with suppress(OSError, ValueError):
                unused = _read_number(folder / limit_file) - _read_number(folder / usage_file)
                stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                cached = sum(int(stats.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
                headrooms.append(max(unused + cached, 0))
    return min(headrooms, default=None)


def _folders(controller: str) -> Iterator[Path]:
    """Our cgroup and its ancestors. Some may not exist, as a container can have its own cgroup mounted as the root."""
    try:
        lines = MEMBERSHIP.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = MOUNT / controller if controllers else MOUNT
            own = Path(path.lstrip("/"))
            yield from (mount / each for each in (own, *own.parents))


def _read_number(path: Path) -> int:
    return int(path.read_text())
