"""What a GPU user gets, on a CPU: XLA, bfloat16 and no feature cache.

Devices and XLA's flags are fixed once a process, so this file also runs as a script.
"""

import io
import json
import os
import subprocess
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from runs import STAGES

from ctx_tf import hardware, training
from ctx_tf.config import gin_config
from ctx_tf.data.synthetic.scenes import generate_scenes
from ctx_tf.errors import UserError
from ctx_tf.training.step import Stepper

QUICK_COMPILING = (
    "--xla_backend_optimization_level=0"
    " --xla_llvm_disable_expensive_passes=true --xla_cpu_parallel_codegen_split_count=1"
)
SMALL = [
    *("choose_hardware.xla=True", "choose_hardware.mixed_precision=True", "Loop.validations=0"),
    *("Detector.canvases=[(96, 128)]", "PlainTrunk.widths=(8, 8, 8)", "Rpn.width=8"),
    "Rpn.anchor_sizes=[(12, 24)]",
    *("Rpn.candidates=40", "Rpn.count=16", "FirstPassLoss.boxes=16", "BoxHead.width=32"),
    *("BoxHead.pool_size=2", "AddOnPredictor.width=16", "LocalSceneContext.regions=2"),
    *("RelationContext.clusters=4", "LinkLoss.iou=0.05", "LinkLoss.person_threshold=0.0"),
    *(f"{stage}/Stage.{s}" for stage in STAGES for s in ("epochs=0", "min_steps=24")),
    *(f"{stage}/Stage.batch_size=4" for stage in STAGES),
]


def trained(folder, kind):
    """Each stage's losses, and the names of the programs that XLA compiled."""
    flags = f"{QUICK_COMPILING} --xla_dump_to={folder}/xla --xla_dump_hlo_as_text"
    flags += " --xla_dump_hlo_module_re=_(gradients|update)_"
    paths = os.pathsep.join(map(str, Path(__file__).parents[1:3]))
    env = os.environ | {"XLA_FLAGS": flags, "PYTHONPATH": paths, "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, __file__, folder, kind], env=env, check=True)
    programs = [path.name for path in folder.glob("xla/*before_optimizations.txt")]
    return json.loads((folder / "losses.json").read_text()), programs


@pytest.mark.slow
def test_the_loss_of_every_stage_falls_on_two_devices(tmp_path):
    losses, programs = trained(tmp_path, "mirrored")
    assert list(losses) == list(STAGES)
    for stage, values in losses.items():
        assert 0 < np.mean(values[-4:]) < np.mean(values[:4]), stage
    assert sum("_gradients_" in name for name in programs) == 2 * len(STAGES)
    assert any("bf16[" in path.read_text() for path in tmp_path.glob("xla/*_gradients_*s.txt"))
    assert (tmp_path / "run/metrics.json").exists()


@pytest.mark.slow
def test_a_stage_compiles_once_a_canvas_whatever_the_number_of_objects(tmp_path):
    _, programs = trained(tmp_path, "mixed")
    assert sum("_gradients_" in name for name in programs) == 2
    assert sum("_update_" in name for name in programs) == 1


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        (tf.errors.ResourceExhaustedError, "OOM when allocating tensor with shape[8,256]"),
        (tf.errors.ResourceExhaustedError, "No space left on device"),
        (tf.errors.UnknownError, "Out of memory while trying to allocate 9 bytes."),
        (tf.errors.InternalError, "Dst tensor is not initialized."),
    ],
)
def test_a_full_device_is_explained(kind, cause):
    with (
        pytest.raises(UserError, match="A lower size") as caught,
        hardware.explained_failures("size"),
    ):
        raise kind(None, None, "Graph execution error:\n" + "a frame\n" * 99 + cause)
    assert str(caught.value).endswith(cause)
    assert len(str(caught.value)) < 400


def test_other_errors_pass():
    with pytest.raises(tf.errors.InternalError), hardware.explained_failures("size"):
        raise tf.errors.InternalError(None, None, "Something else.")


def mixed(example, number):
    """1, 18, 35 or 52 objects, on an image that is upright in every other group of four."""
    fields = {
        name: getattr(example, name)[:1].repeat(1 + 17 * (number % 4), axis=0)
        for name in ("boxes", "labels", "crowd", "areas")
    }
    count = len(fields["boxes"])
    fields |= {"annotation_ids": tuple(range(99 * number, 99 * number + count)), "owners": None}
    if number // 4 % 2:
        file = io.BytesIO()
        Image.open(io.BytesIO(example.source.read_bytes())).transpose(Image.TRANSPOSE).save(
            file, "PNG"
        )
        fields |= {"height": example.width, "width": example.height}
        fields |= {
            "source": SimpleNamespace(read_bytes=file.getvalue),
            "boxes": fields["boxes"][:, [1, 0, 3, 2]],
        }
    return replace(example, masks=(None,) * count, **fields)


def main(folder, kind):
    dataset, losses, step = generate_scenes(train=4, val=2), defaultdict(list), Stepper.step
    config, params = "gin/full.gin", ["choose_hardware.cpu_replicas=2"]
    params += ["base/Stage.min_steps=120", "base/Stage.learning_rate=1e-2"]
    params += ["train.calibration_share=0"]  # Or it may take all the scenes with people.
    if kind == "mixed":
        dataset = generate_scenes(train=8, val=1)
        train = tuple(map(mixed, dataset.splits["train"], range(8), strict=False))
        dataset = replace(dataset, splits={**dataset.splits, "train": train})
        config = "gin/base.gin"
        params = ["Detector.canvases=[(96, 128), (128, 96)]", "base/Stage.batch_size=1"]
        params += ["train.calibration_share=0", "train.stages=[@base/Stage()]"]
        training.trainer._finish = lambda *_: None  # Scoring is compiled apart from the steps.

    def recorded(stepper, *arguments):
        terms, stop = step(stepper, *arguments)
        total = sum(terms.values()) - terms["gradient_norm"]
        losses[stepper._schedule.stage.name].append(total)
        return terms, stop

    Stepper.step, training.trainer.FeatureCache = recorded, lambda: None
    with gin_config([config, "gin/demo.gin"], [*SMALL, *params]):
        training.train(dataset, folder / "run")
    (folder / "losses.json").write_text(json.dumps(losses))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
