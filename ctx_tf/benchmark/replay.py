"""Times the programs that `stablehlo.py` wrote beside this script, in turns with the peer.

It needs JAX, PyTorch and torchvision, and neither TensorFlow nor ctx_tf.
"""

import gzip
import json
import os
import re
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.extend.backend
import numpy as np
import worker
from PIL import Image

FOLDER = Path(__file__).parent
ROWS = json.loads((FOLDER / "rows.json").read_text())
TURNS = 12

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The peer needs room on the same card.
jax.config.update("jax_enable_x64", True)


def program(name: str, folder: Path = FOLDER) -> worker.Case:
    """Pixels go to the device, and results come back, in every call. Weights stay there."""
    text = gzip.decompress((folder / f"{name}.mlir.gz").read_bytes()).decode()
    plan = json.loads((folder / f"{name}.json").read_text())
    compiled = jax.extend.backend.get_backend().compile_and_load(
        text, jax.devices()[:1], jax.extend.backend.get_compile_options(1, 1)
    )
    random = np.random.default_rng(0)
    arguments = [_array(entry, folder, random) for entry in plan["arguments"]]
    arguments = [x if x.dtype == np.uint8 else jax.device_put(x) for x in arguments]
    updated = re.findall(r"parameter_number = (\d+) : i64}, output_index = array<i64: (\d+)>", text)
    memory = compiled.get_compiled_memory_stats()
    size = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    size += memory.output_size_in_bytes - memory.alias_size_in_bytes
    facts: dict[str, Any] = {"GiB planned": round(size / 2**30, 2)}
    pixels = [place for place, x in enumerate(arguments) if x.dtype == np.uint8]
    images = {place: arguments[place] for place in pixels}

    def call(_: int) -> None:
        for place in pixels:
            arguments[place] = jax.device_put(images[place])
        outputs = compiled.execute(arguments)
        for argument, output in updated:
            arguments[int(argument)] = outputs[int(output)]
        results = jax.device_get(dict(zip(plan["results"], outputs, strict=False)))
        outputs[-1].block_until_ready()
        if not all(np.isfinite(x).all() for x in results.values()):
            raise RuntimeError(f"A result of {name} is not finite.")
        facts.update({key: round(float(x), 3) for key, x in results.items() if not x.ndim})
        if "valid" in results:
            facts["detections"] = int(results["valid"][0].sum())

    return worker.Case(call, facts, warm_ups=3)


def _array(entry: dict[str, Any], folder: Path, random: np.random.Generator) -> np.ndarray:
    shape, dtype = entry["shape"], entry["dtype"]
    if "values" in entry:
        return np.array(entry["values"], dtype).reshape(shape)
    if dtype == "uint8":
        files = sorted((folder / "photos").glob("*.jpg"))[: shape[0]]
        return np.stack([np.asarray(Image.open(file)) for file in files])
    return np.asarray(random.normal(entry["mean"], entry["deviation"], shape), dtype)


def compare(name: str, ours: worker.Case) -> None:
    import peer

    case, options = ROWS[name]
    theirs = getattr(peer, case)(**options | {"images": str(FOLDER / "photos")})
    sides = ours, theirs._replace(divisor=1)
    for side in sides:
        for turn in range(side.warm_ups):
            side.call(turn)
    times = np.array([[worker.take_turn(side, turn) for side in sides] for turn in range(TURNS)])
    low, ratio, high = statistics.quantiles(times[:, 1] / times[:, 0])
    mine, other = 1000 * np.median(times, axis=0)
    print(f"{name}: {mine:.2f} ms, peer {other:.2f} ms, {ratio:.2f}x ({low:.2f} to {high:.2f})")
    print(f"  ours: {ours.facts}\n  peer: {theirs.facts}", flush=True)


if __name__ == "__main__":
    print(jax.devices()[0].device_kind, "with JAX", jax.__version__)
    with ThreadPoolExecutor() as pool:
        programs = list(pool.map(program, ROWS))
    for row in zip(ROWS, programs, strict=True):
        compare(*row)
