"""Settings of the whole process, which commands make and the Python API leaves to its host."""

import ctypes
import importlib.machinery
import os
import platform
import sys
from types import ModuleType
from typing import Any

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX = -1, -2, -4


def keep_freed_memory() -> None:
    """Has glibc reuse large blocks, where it would map and fault in each tensor's pages anew."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, 2**30), (_M_TOP_PAD, 2**26):
            ctypes.CDLL(None).mallopt(option, value)


def quieten_tensorflow() -> None:
    """Hides the lines that its C++ side prints, whenever a command comes to import it.

    Does nothing if TF_CPP_MIN_LOG_LEVEL is set below 3.
    """
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL") == "3" and _QuietFinder not in sys.meta_path:
        sys.meta_path.insert(0, _QuietFinder)


class _QuietFinder:
    @staticmethod
    def find_spec(name: str, path: Any, target: Any = None) -> Any:
        spec = importlib.machinery.PathFinder.find_spec(name) if name == "tensorflow" else None
        if spec and spec.origin:
            spec.loader = _QuietLoader(name, spec.origin)
        return spec


class _QuietLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        stderr = os.dup(2)
        try:
            with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), 2)
            super().exec_module(module)
            module.get_logger().setLevel("ERROR")
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
