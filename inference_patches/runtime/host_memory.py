"""How much of the machine's memory a new process may take."""

from pathlib import Path

_MOUNT, _OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# By a line's controllers, which version 2 leaves empty: the limit's file, and what counts against
# it and cannot be dropped as file pages can.
_VERSIONS = {
    "": ("memory.max", ("anon", "shmem")),
    "memory": ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
}


def _left_in_cgroups() -> list[int]:
    """In ours, and in each above it. A container sees its own at the mount's root."""
    found = []
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers not in _VERSIONS:
            continue
        (name, kinds), own = _VERSIONS[controllers], Path(path.lstrip("/"))
        for group in (_MOUNT / controllers / part for part in (own, *own.parents)):
            if (group / name).exists() and (limit := (group / name).read_text().strip()) != "max":
                stat = group / "memory.stat"
                used = dict(map(str.split, stat.read_text().splitlines())) if stat.exists() else {}
                found.append(int(limit) - sum(int(used.get(kind, 0)) for kind in kinds))
    return found


def available_bytes() -> int:
    import psutil  # one of vLLM's dependencies

    return int(min([psutil.virtual_memory().available, *_left_in_cgroups()]))
