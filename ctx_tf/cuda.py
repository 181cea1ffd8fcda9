"""Lets TensorFlow find the CUDA libraries of the `gpu` extra. This imports no TensorFlow."""

import contextlib
import ctypes
import importlib.util
import itertools
from pathlib import Path

# Their folders are missing from the search paths of TensorFlow 2.21 and of cuDNN.
_LIBRARIES = ("cusolver/lib/libcusolver.so.11", "cuda_nvrtc/lib/libnvrtc.so.12")


def load_libraries() -> None:
    """TensorFlow looks once, when it first needs its devices. Without cuSOLVER it uses no GPU."""
    wheels = importlib.util.find_spec("nvidia")
    folders = (wheels and wheels.submodule_search_locations) or ()
    for folder, library in itertools.product(folders, _LIBRARIES):
        with contextlib.suppress(OSError):  # A run says so if it leaves a card unused.
            ctypes.CDLL(str(Path(folder, library)))


def has_card(root: Path = Path("/")) -> bool:
    """Whether the NVIDIA driver shows a card, on Linux or in WSL2."""
    return any(root.glob("dev/nvidia[0-9]*")) or any(root.glob("usr/lib/wsl/lib/libcuda.so*"))
