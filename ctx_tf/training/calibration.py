"""What is set after training, on images that no stage has seen."""

from collections.abc import Sequence

from ctx_tf.data.dataset import Example
from ctx_tf.evaluation.alarms import labelled_chances
from ctx_tf.evaluation.calibration import temperature_factor
from ctx_tf.evaluation.threshold import operating_threshold, too_few_to_calibrate
from ctx_tf.models import CloseLook
from ctx_tf.structures.detections import Detections
from ctx_tf.training.validation import Validator


def calibrate(
    validator: Validator, held_out: Sequence[Example], fitted: Sequence[Example] = ()
) -> tuple[Sequence[Example], list[Detections]]:
    """Sets the operating threshold and the close look's temperature.

    Where too few images are held out, `fitted` ones join them for the threshold. Returns the
    images that it used, and the detections in them.
    """
    model, examples, images = validator.model, held_out, "calibration"
    if too_few_to_calibrate(held_out):
        examples, images = [*held_out, *fitted], "training and calibration"
    found = validator.detect(examples, "Calibrating")
    threshold = operating_threshold(model.categories, examples, found, images)
    model.detector.configure(threshold=threshold)
    predictor = model.detector.parts().get("add_ons")
    if model.roles and held_out and isinstance(predictor, CloseLook):
        shown = [detections.above(threshold) for detections in found[: len(held_out)]]
        factor = temperature_factor(
            *labelled_chances(model.categories, held_out, shown, model.roles)
        )
        predictor.configure(temperature=predictor.temperature * factor)
    return examples, found
