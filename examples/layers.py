"""The four public layers, each in a plain Keras model. Boxes are (x1, y1, x2, y2) in pixels."""

import keras
import numpy as np

from ctx_tf.layers import Heatmaps, NoisyOr, RelationContext, RoiPool


def box_classifier(classes: int) -> keras.Model:
    """`RoiPool`: a Fast R-CNN head on any feature map."""
    image, boxes = keras.Input((64, 64, 3)), keras.Input((None, 4))
    maps = keras.layers.Conv2D(8, 4, strides=4, activation="relu")(image)
    pooled = RoiPool(strides=[4], size=2)([maps], boxes)
    logits = keras.layers.Dense(classes)(keras.layers.Reshape((-1, 2 * 2 * 8))(pooled))
    return keras.Model([image, boxes], logits)


def image_classifier(classes: int) -> keras.Model:
    """`NoisyOr`: learns which regions show a class from labels of whole images."""
    features, valid = keras.Input((10, 8)), keras.Input((10,), dtype="bool")
    presence = NoisyOr(classes, regions=10)(features, valid)
    return keras.Model([features, valid], keras.ops.exp(presence.log_present))


def relation_classifier(classes: int, boxes: np.ndarray, regions: np.ndarray) -> keras.Model:
    """`RelationContext`: classifies boxes by where they lie among a few regions."""
    layer = RelationContext(clusters=8, relation_width=8, width=16)
    layer.adapt(boxes, regions)
    inputs = [keras.Input((None, 4)), keras.Input((2, 4)), keras.Input((2, 8))]
    inputs.append(keras.Input((2,), dtype="bool"))
    return keras.Model(inputs, keras.layers.Dense(classes)(layer(*inputs)))


def expected_places(items: int) -> keras.Model:
    """`Heatmaps`: how strongly each box lies where some person's item is expected."""
    boxes, heights = keras.Input((None, 4)), keras.Input((None,))
    centres, confidences = keras.Input((None, items, 2)), keras.Input((None, items))
    layer = Heatmaps(sigma=0.1, threshold=None, floor=0, gain=1, size=1)
    inputs = [boxes, centres, confidences, heights]
    return keras.Model(inputs, layer(*inputs)[:, :, 0, 0])
