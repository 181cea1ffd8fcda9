"""Training in stages. Subclass `Objective` for a loss of your own."""

from ctx_tf.data.augmentation import Augmentation
from ctx_tf.training.cache import FeatureCache
from ctx_tf.training.close_look_loss import CloseLookLoss
from ctx_tf.training.loop import Loop
from ctx_tf.training.objectives import (
    DetectionLoss,
    FirstPassLoss,
    Objective,
    PresenceLoss,
    PriorLoss,
    ProposalLoss,
)
from ctx_tf.training.person_objectives import AddOnLoss, LinkLoss
from ctx_tf.training.rescoring import RescoringLoss
from ctx_tf.training.stages import Stage
from ctx_tf.training.trainer import train

__all__ = [
    "AddOnLoss", "Augmentation", "CloseLookLoss", "DetectionLoss", "FeatureCache", "FirstPassLoss",
    "LinkLoss", "Loop", "Objective", "PresenceLoss", "PriorLoss", "ProposalLoss", "RescoringLoss",
    "Stage", "train",
]  # fmt: skip
