"""What this machine's CPU offers. This imports no TensorFlow."""

import contextlib
import math
import os
import platform
from pathlib import Path


def cores(quota: Path = Path("/sys/fs/cgroup/cpu.max")) -> int:
    """Those that this process may use, within its container's quota."""
    count = os.process_cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # There is no quota, or it is "max".
        allowed, period = map(int, quota.read_text().split())
        return min(count, math.ceil(allowed / period))
    return count


def has_vnni() -> bool:
    """Whether it multiplies and adds int8 in one instruction."""
    return bool(_flags() & {"avx512_vnni", "avx_vnni"})


def has_fast_bfloat16() -> bool:
    """Without AMX, Intel's bfloat16 instructions are slower than its float32 ones."""
    return "amx_bf16" in _flags() or {"avx512_bf16", "sse4a"} <= _flags()  # Only AMD has SSE4a.


def has_avx2() -> bool:
    return "avx2" in _flags()


def has_slow_onednn() -> bool:
    """On x86 without AVX-512, TensorFlow 2.22's oneDNN convolves about 1,000 times too slowly."""
    return platform.machine() in ("x86_64", "AMD64") and "avx512bw" not in _flags()


def avoid_slow_onednn() -> None:
    """TensorFlow reads this setting once, as it is imported."""
    if has_slow_onednn():
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")


def _flags() -> set[str]:
    """Only Linux tells them."""
    info = Path("/proc/cpuinfo")
    if not info.exists():
        return set()
    with info.open() as lines:
        return set(next((line for line in lines if line.startswith("flags")), "").split())
