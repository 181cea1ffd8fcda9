import re

import numpy as np
import tensorflow as tf
from references import random_boxes, run

from ctx_tf.ops.pooling import crop_and_resize_max


def gradient(maps, boxes):
    with tf.GradientTape() as tape:
        tape.watch(maps)
        pooled = crop_and_resize_max([maps], [8], boxes, 2, 2)
    return tape.gradient(pooled, maps)


def test_the_compiled_gradient_fills_one_dense_map():
    boxes = random_boxes(np.random.default_rng(0), 1, 3)
    compiled = tf.function(gradient, jit_compile=True)
    ir = compiled.experimental_get_compiler_ir(tf.ones([1, 18, 18, 5]), boxes)()
    dense = re.findall(r"= f32\[400,5\]\S* (\w+)\(", ir)  # 18 x 18 entries and their border.
    assert dense.count("scatter") == 4
    assert "add" not in dense


def test_bfloat16_gradients_of_many_equal_boxes_add_up():
    maps = tf.cast(np.random.default_rng(0).normal(size=(1, 8, 8, 3)), tf.bfloat16)
    boxes = np.array([[[8, 8, 40, 40]] * 1024], "f")
    many, one = (run(gradient, maps, b, xla=True).astype("f") for b in (boxes, boxes[:, :1]))
    assert one.sum() == 2 * 2 * 3
    np.testing.assert_array_equal(many, 1024 * one)
