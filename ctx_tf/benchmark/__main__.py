"""The worker for our side of each row."""

import importlib.metadata
import logging
from collections.abc import Callable

import keras
import tensorflow as tf

from ctx_tf.benchmark import commands, inference, materials, operations, training, worker

CASES: list[Callable[..., worker.Case]] = [
    materials.prepare,
    *(inference.inference, inference.api, inference.saved_model, inference.contexts),
    *(inference.litert_size, inference.compilations),
    *(commands.predict, commands.evaluate, commands.command, commands.command_memory),
    commands.import_tensorflow,
    *(training.step, training.whole_run, training.pipeline),
    *(operations.pool, operations.relation_head),
]


def main() -> None:
    logging.basicConfig()
    logging.getLogger("ctx_tf").setLevel(logging.INFO)
    gpus = tf.config.list_physical_devices("GPU")
    versions = {"tensorflow": tf.__version__, "keras": keras.__version__}
    for name in "ai-edge-litert", "ctx_tf":
        versions |= {d.name: d.version for d in importlib.metadata.distributions(name=name)}
    if gpus:
        versions["GPU"] = tf.config.experimental.get_device_details(gpus[0])["device_name"]
    worker.serve(
        {case.__name__: case for case in CASES},
        versions,
        lambda: tf.config.experimental.get_memory_info("GPU:0")["peak"] if gpus else None,
    )


if __name__ == "__main__":
    main()
