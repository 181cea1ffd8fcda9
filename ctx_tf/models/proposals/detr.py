"""DETR (Carion et al., 2020) as a proposer. B images, N queries, K classes."""

from typing import TYPE_CHECKING, Any

import keras
import tensorflow as tf

from ctx_tf.errors import UserError
from ctx_tf.layers.base import configurable, named_weights, output_layer
from ctx_tf.layers.transformer import Tokens, TransformerLayer, layer_norm, sine_positions
from ctx_tf.models import hub
from ctx_tf.models.proposals.base import Proposals, Proposer
from ctx_tf.ops import boxes as box_ops
from ctx_tf.ops.tensors import as_cells, shape_list

if TYPE_CHECKING:
    from ctx_tf.models.detector import Detector
    from ctx_tf.models.scene import Scene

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

    reads = ("features",)

    def __init__(
        self,
        pretrained: str | None = "facebook/detr-resnet-50",
        width: int = 256,
        heads: int = 8,
        layers: int = 6,
        hidden: int = 2048,
        count: int = 100,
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

    def attach(self, detector: "Detector") -> None:
        ids = {name: i for i, name in enumerate(_COCO_NAMES) if name}
        if self.pretrained is None:
            ids = {name.casefold(): i for i, name in enumerate(detector.classes)}
        if unknown := [name for name in detector.classes if name.casefold() not in ids]:
            raise UserError(
                f"DETR knows COCO's 80 classes, and not: {', '.join(unknown[:8])}. For other"
                " classes, train gin/full.gin."
            )
        self._columns = tuple(ids[name.casefold()] for name in detector.classes)

    def propose(self, scene: "Scene") -> Proposals:
        memory = self._encode(
            scene.features[-1], scene.image_size, scene.detector.trunk.strides[-1]
        )
        positions = tf.cast(self.queries, memory.values.dtype)[None]
        x = tf.zeros([shape_list(memory.values)[0], self.count, self.width], positions.dtype)
        for layer in self.decoder:
            x = layer(Tokens(x, positions), memory)
        boxes = x = self.norm(x)
        for layer in self.regressor:
            boxes = layer(boxes)
        corners = box_ops.from_centres(boxes[..., :2], boxes[..., 2:])
        corners = box_ops.rescale(corners, tf.ones_like(scene.image_size), scene.image_size)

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
