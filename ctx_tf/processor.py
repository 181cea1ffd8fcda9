"""What this machine's CPU offers. This imports no TensorFlow."""

import contextlib
import math
import os
from pathlib import Path


def cores(quota: Path = Path("/sys/fs/cgroup/cpu.max")) -> int:
    """Those that this process may use, within its container's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with contextlib.suppress(OSError, ValueError):  # There is no quota, or it is "max".
        allowed, period = map(int, quota.read_text().split())
        return min(count or 1, math.ceil(allowed / period))
    return count or 1


def has_vnni() -> bool:
    """Whether it multiplies and adds int8 in one instruction."""
    return bool(_flags() & {"avx512_vnni", "avx_vnni"})


def has_bfloat16() -> bool:
    return bool(_flags() & {"avx512_bf16", "amx_bf16"})


def has_avx2() -> bool:
    return "avx2" in _flags()


def _flags() -> set[str]:
    """Only Linux tells them."""
    info = Path("/proc/cpuinfo")
    if not info.exists():
        return set()
    with info.open() as lines:
        return set(next((line for line in lines if line.startswith("flags")), "").split())
