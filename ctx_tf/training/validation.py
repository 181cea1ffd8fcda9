"""Running the detector over held-out images, on all replicas."""

from typing import Any

from tqdm import tqdm

from ctx_tf.data.detections import Detections
from ctx_tf.models.detector import Outputs
from ctx_tf.models.records import to_detections
from ctx_tf.models.scene import Scene
from ctx_tf.models.storage import Model
from ctx_tf.training.feed import Feed
from ctx_tf.training.frozen import FrozenPieces


def detect(model: Model, feed: Feed, pieces: FrozenPieces, title: str) -> list[Detections]:
    """The detections of each of the feed's examples, in their order."""

    def outputs(batch: dict[str, Any]) -> Outputs:
        scene = Scene(model.detector, batch)
        return model.detector.outputs_of(scene, batch["original_size"], model.threshold)

    results = feed.map(pieces, outputs)
    found = dict(tqdm(results, title, len(feed.examples), leave=False, unit="image"))
    return [to_detections(found[number], model.categories) for number in sorted(found)]
