from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
from detectors import local_scene, noise_inputs, person_context, small_detector
from references import greedy_nms, iou, layout
from scipy.special import expit, softmax

from ctx_tf.errors import UserError
from ctx_tf.layers.base import named_weights
from ctx_tf.models.contexts.neighbourhood import NeighbourhoodContext
from ctx_tf.models.contexts.own_network import OwnNetwork
from ctx_tf.models.contexts.peers import Peers
from ctx_tf.models.contexts.scene_prior import ScenePrior
from ctx_tf.models.heads.box_head import BoxHead
from ctx_tf.models.trunks.plain import PlainTrunk


def randomise(layer):
    random, weights = np.random.default_rng(0), named_weights(layer)
    for weight in weights.values():
        weight.assign(random.normal(size=weight.shape))
    return {name: weight.numpy() for name, weight in weights.items()}


@pytest.fixture(scope="module")
def detector():
    return small_detector(local_scene(prior=ScenePrior(0.7), peers=Peers(3, 4)))


def test_the_prior_is_a_noisy_or_over_the_cells_on_the_image(detector):
    prior = detector.contexts[0].prior
    weights, inputs = randomise(prior), noise_inputs()
    forward = detector.forward(inputs | {"image_size": np.array([[64, 96], [20, 33]])})
    cells = forward.features[-1][1, :2, :3].numpy().reshape(6, -1)
    cells /= np.sqrt((cells**2).mean(-1, keepdims=True) + 1e-4)
    logits = cells @ weights["noisy_or/classifier/kernel"] + weights["noisy_or/classifier/bias"]
    present = 1 - np.prod(1 - expit(logits), axis=0)
    offsets = prior.offsets(prior.presence(forward).log_present)
    np.testing.assert_allclose(offsets[1, 0], [0, *0.7 * np.log(present)], atol=1e-4)


def test_each_peer_votes_on_its_class_and_on_all(detector):
    peers, forward = detector.contexts[0].peers, detector.forward(noise_inputs(1))
    weights = randomise(peers)
    chances = softmax(forward.first_pass.logits[0], -1)[:, 1:]
    boxes = detector.coder.decode(
        forward.first_pass.deltas[0, :, 0], forward.regions.boxes[0]
    ).numpy()
    sureness = chances.max(-1)
    kept = greedy_nms(boxes, sureness, forward.regions.proposed[0].numpy(), 0.5, np.zeros(12))[:3]

    def inside(a, b):
        overlap = np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0)
        return overlap.prod() / (a[2:] - a[:2]).prod()

    expected = np.zeros((12, 5))
    for n, box in enumerate(boxes):
        for t in kept:
            place, peer = layout(box, boxes[t]), boxes[t]
            shares = iou(box, peer), inside(box, peer), inside(peer, box), sureness[t], sureness[n]
            x = np.r_[place, np.abs(place[:2]), 2 * np.array(shares)]
            for name in "hidden0", "hidden1":
                x = np.maximum(x @ weights[f"{name}/kernel"] + weights[f"{name}/bias"], 0)
            own, every = x @ weights["votes/kernel"] + weights["votes/bias"]
            expected[n, 1:] += own * chances[t] + every * sureness[t] / 4
    np.testing.assert_allclose(peers.offsets(forward)[0], expected, rtol=1e-3, atol=1e-3)


def test_without_proposals_no_peer_votes(detector):
    randomise(detector.contexts[0].peers)
    regions = detector.forward(noise_inputs(1)).regions
    regions = regions._replace(proposed=tf.zeros_like(regions.proposed))
    forward = detector.forward(noise_inputs(1) | {"regions": regions})
    assert not detector.contexts[0].peers.offsets(forward).numpy().any()


def test_the_neighbourhood_is_fc7_at_two_and_four_times_the_size():
    forward = small_detector(NeighbourhoodContext()).forward(noise_inputs(1))
    box = forward.regions.boxes[0, 0].numpy()
    centre, half = (box[:2] + box[2:]) / 2, (box[2:] - box[:2]) / 2
    views = [np.clip(np.r_[centre - k * half, centre + k * half], 0, [96, 64] * 2) for k in (2, 4)]
    expected = forward.box_features(tf.constant([views], tf.float32)).numpy().ravel()
    np.testing.assert_allclose(
        forward.context_outputs["neighbourhood"].features[0, 0], expected, atol=1e-4
    )


def own_network(width=8):
    return OwnNetwork(PlainTrunk((4, 4, 6, 6), (8, 16)), BoxHead(width, 3))


def test_an_own_network_starts_as_a_copy_when_its_stage_begins():
    detector = small_detector(local_scene(network=own_network()))
    context, trunk = detector.contexts[0], named_weights(detector.trunk)
    context.begin_stage(detector.base, ["final"])
    ours = named_weights(context.network.trunk)
    assert not np.allclose(ours["reduce0/kernel"], trunk["reduce0/kernel"])
    neckless = SimpleNamespace(trunk=detector.trunk, head=BoxHead(8, 3))
    neckless.head(tf.zeros([1, 1, 3, 3, 6]))
    context.begin_stage(neckless, ["mil", "mil_network"])
    for name, weight in trunk.items():
        np.testing.assert_array_equal(ours[name], weight)


def test_an_own_network_unlike_the_detector_is_refused():
    detector = small_detector(person_context(crop_size=32, network=own_network(6)))
    with pytest.raises(UserError, match=r"OwnNetwork\.head must be like"):
        detector.contexts[0].begin_stage(detector.base, ["add_ons"])


def test_skipping_the_crops_of_padding_changes_no_real_persons_guess():
    detector = small_detector(person_context(crop_size=32, max_refined=None))
    people = tf.constant([[[0, 0, 30, 60], [40, 5, 70, 45], [20, 10, 80, 50.0]]] * 2)
    valid = np.array([[False, True, False], [True, False, True]])
    predictor, forward = detector.contexts[0].predictor, detector.forward(noise_inputs())
    some, all_ = (predictor.guess(forward, people, tf.constant(v)) for v in (valid, valid | True))
    for one, other in zip(some, all_, strict=True):
        np.testing.assert_allclose(one[valid], other[valid], atol=1e-5)
