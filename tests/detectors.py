"""Small untrained detectors."""

import numpy as np

from ctx_tf.layers import Heatmaps, RelationContext
from ctx_tf.layers.base import building
from ctx_tf.models import CloseLook, Dinov2, Linker
from ctx_tf.models.contexts.add_ons import AddOnPredictor
from ctx_tf.models.contexts.local_scene import LocalSceneContext
from ctx_tf.models.contexts.person import PersonContext
from ctx_tf.models.detector import Detector
from ctx_tf.models.heads.box_head import BoxCoder, BoxHead
from ctx_tf.models.heads.selection import Selection
from ctx_tf.models.necks import Fpn
from ctx_tf.models.proposals.rpn import Rpn
from ctx_tf.models.trunks.plain import PlainTrunk

CLASSES = ("helmet", "person", "dog", "vest")


def local_scene(**options):
    return LocalSceneContext(
        RelationContext(relation_width=4, width=8), **{"regions": 3, **options}
    )


def person_context(linker=None, **options):
    return PersonContext(AddOnPredictor(width=8, **options), Heatmaps(), linker)


def close_look(detr=None, **options):
    trunk = Dinov2(None, layers=(1,), width=8, heads=2)
    options = {"max_people": 6, "person_threshold": 0.01, "trained_people": 2, **options}
    predictor = CloseLook(trunk, detr, grid=(4, 3), width=8, **options)
    return PersonContext(predictor, Heatmaps(0.15, None, 0, 4), Linker())


def small_detector(*contexts, seed=0, policy="float32", **options):
    with building(policy, seed):
        return _small_detector(contexts, **options)


def _small_detector(
    contexts,
    classes=CLASSES,
    per_class=False,
    proposer=None,
    add_ons=("helmet", "vest"),
    absence_classes=(),
):
    detector = Detector(
        classes,
        PlainTrunk((4, 4, 6, 6), (8, 16)),
        Fpn(5),
        proposer or Rpn(((16, 24), (32, 48), (64, 96)), width=5, candidates=40, count=12),
        BoxHead(8, 3),
        BoxCoder(per_class),
        Selection(10, voting=True),
        contexts,
        "person",
        [name for name in add_ons if name in classes],
        [(64, 96), (96, 64)],
        absence_classes,
    )
    detector.build()
    return detector


def noise_inputs(count=2):
    images = np.random.default_rng(0).integers(256, size=(count, 64, 96, 3), dtype=np.uint8)
    return {"image": images, "image_size": np.array([[64, 96], [50, 80]][:count], np.int32)}
