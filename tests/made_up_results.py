"""Results as a model would give them, written by hand."""

import numpy as np
from scoring_cases import HELMET, PERSON, found

from ctx_tf.data.attachments import Roles
from ctx_tf.inference.result import Result
from ctx_tf.structures.detections import Verdict

ROLES = Roles("Person", ("helmet", "vest"), ("helmet",))
HAS, LACKS, UNSURE, NONE = Verdict.HAS, Verdict.LACKS, Verdict.UNSURE, Verdict.NONE
P_LACKS = {HAS: 0.05, LACKS: 0.95, UNSURE: 0.5, NONE: 0.0}


def result(rows, owners=None, image=None, roles=ROLES, **verdicts):
    """`rows` lists (label, box, score), and each keyword an item's verdict for every row."""
    fields = vars(found(rows, owners)) | {
        "p_lacks": {item: np.array([P_LACKS[v] for v in own]) for item, own in verdicts.items()},
        "verdicts": {item: np.array(own, np.int32) for item, own in verdicts.items()},
    }
    image = np.full((480, 640, 3), 90, np.uint8) if image is None else image
    return Result(**fields, image=image, threshold=0.5, roles=roles)


def site(**options):
    """Not by score: a faint person, one with a helmet and a faint one, and one without."""
    rows = [
        (PERSON, (500, 100, 560, 300), 0.2),
        (HELMET, (110, 100, 140, 130), 0.7),
        (PERSON, (100, 100, 160, 300), 0.9),
        (HELMET, (120, 100, 150, 130), 0.3),
        (PERSON, (300, 100, 360, 300), 0.8),
    ]
    helmet, vest = [NONE, NONE, HAS, NONE, LACKS], [NONE, NONE, LACKS, NONE, UNSURE]
    return result(rows, [-1, 2, -1, 2, -1], helmet=helmet, vest=vest, **options)
