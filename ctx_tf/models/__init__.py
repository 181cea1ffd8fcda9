"""The detector and its parts. Subclass `Context`, `Trunk`, `Head` or `Proposer` for your own."""

from ctx_tf.layers.base import Part, output_layer, per_class
from ctx_tf.models.contexts.add_ons import AddOnPredictor
from ctx_tf.models.contexts.base import Context
from ctx_tf.models.contexts.close_look import CloseLook
from ctx_tf.models.contexts.linker import Linker
from ctx_tf.models.contexts.local_scene import LocalSceneContext
from ctx_tf.models.contexts.neighbourhood import NeighbourhoodContext
from ctx_tf.models.contexts.own_network import OwnNetwork
from ctx_tf.models.contexts.peers import Peers
from ctx_tf.models.contexts.person import PersonContext
from ctx_tf.models.contexts.scene_prior import ScenePrior
from ctx_tf.models.detector import Detector
from ctx_tf.models.forward_pass import BaseDetector, ForwardPass
from ctx_tf.models.heads.box_head import BoxCoder, BoxHead, Head
from ctx_tf.models.heads.classic import ClassicHead
from ctx_tf.models.heads.selection import Selection
from ctx_tf.models.necks import Fpn
from ctx_tf.models.proposals.base import Proposer
from ctx_tf.models.proposals.detr import Detr
from ctx_tf.models.proposals.files import FileProposer
from ctx_tf.models.proposals.rpn import Rpn
from ctx_tf.models.trunks.base import Trunk
from ctx_tf.models.trunks.classic import AlexNet, Vgg16
from ctx_tf.models.trunks.dinov2 import Dinov2
from ctx_tf.models.trunks.plain import PlainTrunk
from ctx_tf.models.trunks.resnet import ResNet
from ctx_tf.settings import configurable
from ctx_tf.structures.tensors import ContextOutput

__all__ = [
    "AddOnPredictor", "AlexNet", "BaseDetector", "BoxCoder", "BoxHead", "ClassicHead", "CloseLook",
    "Context", "ContextOutput", "Detector", "Detr", "Dinov2", "FileProposer", "ForwardPass", "Fpn",
    "Head", "Linker", "LocalSceneContext", "NeighbourhoodContext", "OwnNetwork", "Part", "Peers",
    "PersonContext", "PlainTrunk", "Proposer", "ResNet", "Rpn", "ScenePrior", "Selection", "Trunk",
    "Vgg16", "configurable", "output_layer", "per_class",
]  # fmt: skip
