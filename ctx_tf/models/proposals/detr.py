"""DETR (Carion et al., 2020) as a proposer. B images, N queries, K classes."""

from typing import Any

import keras
import tensorflow as tf

from ctx_tf.data.names import match_classes
from ctx_tf.errors import UserError
from ctx_tf.layers.base import named_weights, output_layer
from ctx_tf.layers.transformer import Tokens, TransformerLayer, layer_norm, sine_positions
from ctx_tf.models import hub
from ctx_tf.models.forward_pass import BaseDetector, ForwardPass
from ctx_tf.models.proposals.base import Proposer
from ctx_tf.ops import boxes as box_ops
from ctx_tf.ops.tensors import as_cells, shape_list
from ctx_tf.settings import Count, configurable
from ctx_tf.structures.tensors import (
    Proposals,
)

_COCO_NAMES = (  # noqa: SIM905
    ",person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,,"
    "stop sign,parking meter,bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,,"
    "backpack,umbrella,,,handbag,tie,suitcase,frisbee,skis,snowboard,sports ball,kite,"
    "baseball bat,baseball glove,skateboard,surfboard,tennis racket,bottle,,wine glass,cup,fork,"
    "knife,spoon,bowl,banana,apple,sandwich,orange,broccoli,carrot,hot dog,pizza,donut,cake,"
    "chair,couch,potted plant,bed,,dining table,,,toilet,,tv,laptop,mouse,remote,keyboard,"
    "cell phone,microwave,oven,toaster,sink,refrigerator,,book,clock,vase,scissors,teddy bear,"
    "hair drier,toothbrush"
).split(",")
"""By COCO's ids, some of which are unused."""
_OUTPUTS = len(_COCO_NAMES) + 1
"""The last is "no object"."""
_THEIR_NAMES = {"kernel": "weight", "gamma": "weight", "beta": "bias"}


@configurable
class Detr(Proposer):
    """Boxes and class scores from the last map of the trunk that it was trained with.

    It never learns. The detector's classes must be among COCO's, by name.

    Args:
        pretrained: A hub model or a `.safetensors` file under `transformers`' names. None gives
            random weights, and takes any classes.
        layers: In the encoder, and as many in the decoder.
        count: N.
    """

    cached = True

    def __init__(
        self,
        pretrained: str | None = "facebook/detr-resnet-50",
        width: Count = 256,
        heads: Count = 8,
        layers: Count = 6,
        hidden: Count = 2048,
        count: Count = 100,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.pretrained, self.width, self.heads = pretrained, width, heads
        self.layers, self.hidden, self.count = layers, hidden, count
        self.projection = keras.layers.Dense(width, name="input_projection")
        self.encoder, self.decoder = (
            [
                TransformerLayer(width, heads, hidden, decodes, name=f"{side}.layers.{i}")
                for i in range(layers)
            ]
            for side, decodes in (("encoder", False), ("decoder", True))
        )
        self.norm = layer_norm("decoder.layernorm")
        self.classifier = output_layer(_OUTPUTS, "class_labels_classifier", 0.1)
        self.regressor = [
            keras.layers.Dense(
                units, activation, dtype="float32", name=f"bbox_predictor.layers.{i}"
            )
            for i, (units, activation) in enumerate([(width, "relu")] * 2 + [(4, "sigmoid")])
        ]
        self.queries = self.add_weight(
            (count, width),
            keras.initializers.RandomNormal(stddev=1.0),
            name="query_position_embeddings.weight",
        )
        self.trainable = False

    def suits(self, base: BaseDetector) -> bool:
        """Whether the detector has the trunk that it was trained with, and only COCO's classes."""
        if self.pretrained != getattr(base.trunk, "pretrained", None):
            return False
        knows = base.trunk.strides[-1] == 32 and all(match_classes(base.classes, _COCO_NAMES))
        return self.pretrained is None or knows

    def attach(self, base: BaseDetector) -> None:
        ids = list(range(len(base.classes)))
        if self.pretrained is not None:
            ids = [id_ or 0 for id_ in match_classes(base.classes, _COCO_NAMES)]
            if unknown := [name for name, id_ in zip(base.classes, ids, strict=True) if not id_]:
                raise UserError(
                    f"DETR knows COCO's 80 classes, and not: {', '.join(unknown[:8])}. For other"
                    " classes, train gin/full.gin."
                )
        self._columns = tuple(ids)

    def propose(self, forward: ForwardPass) -> Proposals:
        memory = self._encode(
            forward.features[-1], forward.image_size, forward.base.trunk.strides[-1]
        )
        positions = tf.cast(self.queries, memory.values.dtype)[None]
        x = tf.zeros([shape_list(memory.values)[0], self.count, self.width], positions.dtype)
        for layer in self.decoder:
            x = layer(Tokens(x, positions), memory)
        boxes = x = self.norm(x)
        for layer in self.regressor:
            boxes = layer(boxes)
        corners = box_ops.from_centres(boxes[..., :2], boxes[..., 2:])
        corners = box_ops.rescale(corners, tf.ones_like(forward.image_size), forward.image_size)

        # Every output that is none of our classes counts as background.
        logs = tf.nn.log_softmax(self.classifier(x))
        others = sorted(set(range(_OUTPUTS)) - set(self._columns))
        background = tf.reduce_logsumexp(tf.gather(logs, others, axis=-1), -1, keepdims=True)
        logits = tf.concat([background, tf.gather(logs, list(self._columns), axis=-1)], axis=-1)
        return Proposals(corners, tf.ones_like(corners[..., 0], tf.bool), logits)

    def _encode(self, maps: tf.Tensor, image_size: tf.Tensor, stride: int) -> Tokens:
        """Cells wholly on the canvas's padding are masked, and have no say in positions."""
        cells, valid = as_cells(maps, image_size, stride)
        x, extent = self.projection(cells), tf.cast(-(-image_size // stride), tf.float32)
        rows, columns = shape_list(maps)[1:3]
        positions = sine_positions(extent, rows, columns, self.width)
        tokens = Tokens(x, tf.cast(positions, x.dtype), valid)
        for layer in self.encoder:
            tokens = tokens._replace(values=layer(tokens))
        return tokens

    def load_pretrained(self) -> None:
        if self.pretrained is None:
            return
        tensors = {
            k.removeprefix("model."): v for k, v in hub.read_weights(self.pretrained).items()
        }
        try:
            for path, weight in named_weights(self).items():
                *layers, own = path.split("/")
                value = tensors[".".join([*layers, _THEIR_NAMES.get(own, own)])]
                weight.assign(value.reshape(len(value), -1).T if own == "kernel" else value)
        except (KeyError, ValueError) as error:
            raise UserError(f"{self.pretrained} does not hold this DETR ({error}).") from error
