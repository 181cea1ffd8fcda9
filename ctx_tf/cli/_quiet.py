"""Importing TensorFlow without the lines that its C++ side prints at any log level."""

import importlib
import os


def import_tensorflow() -> None:
    """With TF_CPP_MIN_LOG_LEVEL set below 3, the lines are shown."""
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL") != "3":
        return
    stderr = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), 2)
        importlib.import_module("tensorflow").get_logger().setLevel("ERROR")
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
