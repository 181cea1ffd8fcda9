"""The fastest precision that this machine runs well, and in which a model keeps its accuracy."""

import contextlib
import functools
import json
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ctx_tf import cuda, processor
from ctx_tf.data.dataset import Example
from ctx_tf.errors import UserError
from ctx_tf.files import write_atomically
from ctx_tf.inference.predictor import Backend, Predictor
from ctx_tf.precision.cache import Entry, cached
from ctx_tf.precision.saved import NotCached, SavedDetector, has_litert
from ctx_tf.structures.detections import Detections

if TYPE_CHECKING:
    from ctx_tf.precision.trials import Trial

logger = logging.getLogger(__name__)

RECORD_FILE = "precision.json"
FEWEST_WEIGHTS = 5_000_000
"""A smaller model gains too little to repay its conversion."""


def fastest(saved: SavedDetector) -> Backend:
    """A GPU, or any setting of `choose_hardware`, keeps the model on TensorFlow."""
    if saved.bindings or _has_gpu():
        return saved.tensorflow(None)
    recorded = read_record(saved)
    for precision in _offered():
        try:
            trial = recorded.get(precision) or _first_use(saved, precision)
            if trial["kept"]:
                return saved.open(precision)
            logger.info("Not using %s: %s.", precision, _finding(trial))
        except NotCached:
            break
        except UserError as error:
            saved.tensorflow()  # A model that does not load at all says so here.
            logger.info("Not using %s: %s", precision, error)
    return saved.tensorflow()


def record_precision(
    folder: Path, examples: Sequence[Example], reference: Sequence[Detections]
) -> None:
    """Tries the precisions on labelled images until one passes, and notes that in the folder.

    Args:
        reference: The model's detections in those images, in full precision.
    """
    from ctx_tf.precision.trials import on_labels

    saved, trials = SavedDetector(folder), {}
    for precision in _offered() if _may_lower(saved) else ():
        trials[precision] = _trial(saved, precision, lambda m: on_labels(m, examples, reference))
        outcome = "will" if trials[precision]["kept"] else "will not"
        logger.info("A CPU %s predict in %s: %s.", outcome, precision, _finding(trials[precision]))
        if trials[precision]["kept"]:
            break
    if trials:
        record = json.dumps({"model": saved.digest, **trials}, indent=2)
        write_atomically(folder / RECORD_FILE, f"{record}\n".encode())


def read_record(saved: SavedDetector) -> dict[str, Any]:
    """The trials by precision. A record of other weights, or a damaged one, counts as none."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads((saved.folder / RECORD_FILE).read_bytes())
        if record["model"] == saved.digest:
            return {
                name: trial for name, trial in record.items() if name != "model" and "kept" in trial
            }
    return {}


def warn_if_failed(saved: SavedDetector, precision: str) -> None:
    trial = read_record(saved).get(precision)
    if trial and not trial["kept"]:
        logger.warning("This model failed its check in %s: %s.", precision, _finding(trial))


def _first_use(saved: SavedDetector, precision: str) -> Trial:
    """For a model that training has not checked."""

    def make() -> Entry:
        from ctx_tf.precision.trials import without_labels

        if not _may_lower(saved):
            raise NotCached
        reference = Predictor(saved.reference())
        judge = functools.partial(without_labels, reference=reference, folder=saved.folder)
        return {}, _trial(saved, precision, judge)

    return cached(["trial", precision, saved.digest], make)[1]


def _trial(saved: SavedDetector, precision: str, judge: Callable[[Predictor], Trial]) -> Trial:
    try:
        return judge(Predictor(saved.open(precision)))
    except Exception as error:  # Whatever the converter raises, float32 still works.
        return {"kept": False, "reason": str(error).partition("\n")[0].rstrip(".") or repr(error)}


def _finding(trial: Trial) -> str:
    if (lost := trial.get("AP50_lost")) is not None:
        return f"AP50 changes by {-100 * lost:+.1f} on {trial['images']} calibration image(s)"
    if "agreement" in trial:
        return f"it agrees {trial['agreement']:.0%} with float32 on {trial['images']} image(s)"
    return trial.get("reason", "the calibration images have nothing to find")


def _may_lower(saved: SavedDetector) -> bool:
    return saved.is_stock() and saved.reference().trained.detector.count_params() >= FEWEST_WEIGHTS


def _offered() -> list[str]:
    """Fastest first."""
    return ["int8"] * has_litert() + ["bfloat16"] * processor.has_fast_bfloat16()


def _has_gpu() -> bool:
    """Asks TensorFlow only where there is a card."""
    if not cuda.has_card() or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    import tensorflow as tf

    return bool(tf.config.get_visible_devices("GPU"))
