"""Lets TensorFlow find the CUDA libraries of the `gpu` extra. This imports no TensorFlow."""

import contextlib
import ctypes
import importlib.util
from pathlib import Path

_NVRTC = "cuda_nvrtc/lib/libnvrtc.so.12"


def load_libraries() -> None:
    """cuDNN compiles kernels with NVRTC, whose folder is missing from its search path."""
    wheels = importlib.util.find_spec("nvidia")
    for folder in (wheels and wheels.submodule_search_locations) or ():
        with contextlib.suppress(OSError):
            ctypes.CDLL(str(Path(folder, _NVRTC)))


def has_card(root: Path = Path("/")) -> bool:
    """Whether the NVIDIA driver shows a card, on Linux or in WSL2."""
    return any(root.glob("dev/nvidia[0-9]*")) or any(root.glob("usr/lib/wsl/lib/libcuda.so*"))
