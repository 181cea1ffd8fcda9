"""Named arrays and a JSON description in one safetensors file, with a checksum over both."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from ctx_tf.errors import UserError
from ctx_tf.files import write_atomically

Arrays = dict[str, NDArray]


def encode_arrays(arrays: Arrays, description: Mapping[str, Any]) -> bytes:
    text = json.dumps(description)
    return safetensors.numpy.save(arrays, {"ctx_tf": text, "crc32": _checksum(arrays, text)})


def write_arrays(path: Path, arrays: Arrays, description: Mapping[str, Any]) -> None:
    write_atomically(path, encode_arrays(arrays, description))


def read_arrays(path: Path) -> tuple[Arrays, dict[str, Any]]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        text = metadata.get("ctx_tf", "{}")
        if "crc32" in metadata and metadata["crc32"] != _checksum(arrays, text):
            raise ValueError("its contents do not match its checksum")
        if "crc32" not in metadata and (blank := _blank_weight(arrays)):
            raise ValueError(f"{blank} is overwritten with zeros")
        return arrays, json.loads(text)
    except (safetensors.SafetensorError, ValueError) as error:
        raise UserError(f"{path} is damaged: {error}. Restore it from a copy.") from error


def _checksum(arrays: Arrays, text: str) -> str:
    value = zlib.crc32(text.encode())
    for name in sorted(arrays):
        value = zlib.crc32(
            np.ascontiguousarray(arrays[name]).reshape(-1).view(np.uint8).data, value
        )
    return f"{value:08x}"


def _blank_weight(arrays: Arrays) -> str | None:
    """Files of format 1 have no checksum. These layers start from noise, so never end in zeros."""
    noisy = "trunk/", "neck/", "head/", "proposer/conv/"
    kernels = (name for name in arrays if name.startswith(noisy) and name.endswith("kernel"))
    return next((name for name in kernels if not arrays[name].ravel()[-4096:].any()), None)
