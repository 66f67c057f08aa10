"""How much more memory this process can take on a device."""

import math
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

_PROC = Path("/proc")
# For each version of cgroups: the limit, the use, and the parts of the use that are given back on demand.
_CGROUP_FILES = {
    "cgroup2": ("memory.max", "memory.current", ("inactive_file", "active_file")),
    "cgroup": (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_inactive_file", "total_active_file"),
    ),
}


def free_memory(device: torch.device) -> tuple[float, str]:
    """In bytes, and what sets that bound. Infinite where the system does not say."""
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused, f"on {device}"
    if device.type == "mps":
        return max(0, torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()), "on the GPU"
    bounds = [*_of_machine(), *_of_containers(), *_of_process()] if device.type == "cpu" else []
    free, where = min(bounds, default=(math.inf, ""))
    return max(0, free), where


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _figures(path: Path) -> dict[str, int]:
    """Of a file with a name and a number on each line, in bytes."""
    lines = re.findall(r"^(\w+):?\s+(\d+)( kB)?$", _text(path), re.MULTILINE)
    return {name: int(number) * (1024 if unit else 1) for name, number, unit in lines}


def _of_machine() -> Iterator[tuple[float, str]]:
    if "MemAvailable" in (figures := _figures(_PROC / "meminfo")):
        yield figures["MemAvailable"], "on this machine"
    elif hasattr(os, "sysconf"):
        yield os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), "on this machine, at most"


def _of_containers() -> Iterator[tuple[float, str]]:
    for kind, folder in _cgroup_folders():
        limit_file, use_file, caches = _CGROUP_FILES[kind]
        if (limit := _text(folder / limit_file).strip()).isdigit():
            figures = _figures(folder / "memory.stat")
            used = int(_text(folder / use_file) or 0) - sum(figures.get(name, 0) for name in caches)
            yield int(limit) - used, "under the container's memory limit"


def _cgroup_folders() -> Iterator[tuple[str, Path]]:
    """Those of this process's memory cgroup and of its ancestors, each of which may have a limit."""
    groups = re.findall(r"^\d+:(|[^:\n]*\bmemory\b[^:\n]*):(.*)$", _text(_PROC / "self/cgroup"), re.MULTILINE)
    paths = {"cgroup" if controllers else "cgroup2": Path(path) for controllers, path in groups}
    pattern = r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S+ (\S+)$"
    for root, mount, kind, options in re.findall(pattern, _text(_PROC / "self/mountinfo"), re.MULTILINE):
        if kind in paths and (kind == "cgroup2" or "memory" in options.split(",")):
            # Inside a container, the mount is often the process's own group.
            inner = paths[kind].relative_to(root) if paths[kind].is_relative_to(root) else Path()
            yield from ((kind, Path(mount) / folder) for folder in (inner, *inner.parents))


def _of_process() -> Iterator[tuple[float, str]]:
    if sys.platform == "linux":
        import resource

        figures = _figures(_PROC / "self/status")
        for name, use in (("RLIMIT_AS", "VmSize"), ("RLIMIT_DATA", "VmData")):
            if (limit := resource.getrlimit(getattr(resource, name))[0]) != resource.RLIM_INFINITY:
                yield limit - figures.get(use, 0), f"under the process's {name}"
