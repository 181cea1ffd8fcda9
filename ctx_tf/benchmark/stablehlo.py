"""Writes the GPU rows' compiled programs, for a card that has JAX but no TensorFlow.

python -m ctx_tf.benchmark.stablehlo NEW_FOLDER    # needs no card
python NEW_FOLDER/replay.py                        # on the card
"""

import gzip
import json
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from ctx_tf.benchmark import inference, materials, rows, training
from ctx_tf.data.inputs import input_specs
from ctx_tf.files import local_path
from ctx_tf.inference.runner import trace
from ctx_tf.training.stages import Schedule
from ctx_tf.training.step import Stepper


def write_rows(folder: Path, size: Sequence[int], gin_params: Sequence[str] = ()) -> None:
    folder.mkdir(parents=True)
    name, images = "{}x{}".format(*size), str(folder / "photos")
    materials.prepare(str(folder), [name], 8, ())
    (folder / name).rename(images)
    for script in "replay.py", "peer.py", "worker.py":
        shutil.copy(Path(__file__).with_name(script), folder)
    against_peer = (row for row in rows.all_rows((), 8, {}) if row.name.startswith("gpu"))
    peers = {r.name[4:]: (r.other.case, r.other.options) for r in against_peer if r.other}
    (folder / "rows.json").write_text(json.dumps(peers))

    detector, stage, hardware = materials.same_size(size, 8, False, True, gin_params)
    stepper = Stepper(detector, Schedule(stage, 10**5, 8), hardware)

    def step(batch: Any) -> Any:
        gradients, terms = stepper.gradients(batch)
        stepper.update(gradients)
        return terms

    batch = next(training.batches(detector, images, hardware, 8, steps=1))
    write_program(folder / "step", tf.function(step, jit_compile=True, autograph=False), batch)
    detector.trunk.fold()
    for count in 1, 8:
        inputs = inference.inputs_of(detector, images, count)
        batch = tf.nest.map_structure(lambda *arrays: tf.constant(np.stack(arrays)), *inputs)
        detect = trace(lambda x: detector(x), {k: input_specs()[k] for k in batch}, count, True)
        write_program(folder / f"batch-{count}", detect, batch)


def write_program(path: Path, function: Any, batch: Any) -> None:
    """Pixels are left to the photos. Of a weight, only its mean and deviation are kept."""
    text = function.experimental_get_compiler_ir(batch)(stage="stablehlo")
    path.with_suffix(".mlir.gz").write_bytes(gzip.compress(text.encode(), 3))
    concrete = function.get_concrete_function(batch)
    variables = {id(variable.handle): variable for variable in concrete.variables}
    arguments = []
    for x in map(np.asarray, tf.nest.flatten(batch)):
        values = {} if x.dtype == np.uint8 else {"values": x.tolist()}
        arguments.append({"shape": x.shape, "dtype": x.dtype.name, **values})
    for x in (np.asarray(variables.get(id(h), h)) for h in concrete.captured_inputs):
        spread = {"mean": float(x.mean(dtype=float)), "deviation": float(x.astype(float).std())}
        arguments.append({"shape": x.shape, "dtype": x.dtype.name, **spread})
    results = [
        key for key, *_ in tf.__internal__.nest.yield_flat_paths(concrete.structured_outputs)
    ]
    path.with_suffix(".json").write_text(json.dumps({"arguments": arguments, "results": results}))


if __name__ == "__main__":
    write_rows(local_path(sys.argv[1]), rows.GPU_SIZE)
