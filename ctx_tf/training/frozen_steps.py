"""Running the frozen start of the detector once an image, and not once a step."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ctx_tf.data.canvas import Canvases
from ctx_tf.data.dataset import Example, Proposed
from ctx_tf.data.digests import digest, proposed_arrays
from ctx_tf.data.pipeline import View, element_spec, view_pixels
from ctx_tf.data.proposals import given_boxes
from ctx_tf.errors import UserError
from ctx_tf.layers.base import describe
from ctx_tf.models.detector import Detector, Piece
from ctx_tf.models.scene import Scene
from ctx_tf.models.storage import Arrays, arrays_of, weights_of
from ctx_tf.progress import progress
from ctx_tf.training.cache import FeatureCache

_UNCACHED = ("image", "given")
"""The pieces that come from the example itself."""
_PROBE = Proposed(
    np.array([[0.1, 0.2, 0.6, 0.9], [0.5, 0.3, 0.7, 0.4]]),
    np.zeros(2, np.int32),
    np.array([0.9, 0.4], np.float32),
)


class FrozenPieces:
    """Supplies what one stage reads: the latest pieces of the scene that it leaves unchanged.

    A shelf's key covers the settings and weights behind the piece, and the piece's value for a
    test image, which catches changes to the code. An entry's name covers the image's bytes,
    and its proposals where the piece depends on them.

    Args:
        reads: The pieces that the stage's losses read.
        learns: The parts that it changes.
        cache: None supplies pixels, and leaves all the work to the step.
        exact: Keep features in 32 bits, as scoring does, and not in 16.
    """

    def __init__(
        self,
        detector: Detector,
        reads: Collection[str],
        learns: Collection[str],
        cache: FeatureCache | None,
        exact: bool = False,
    ) -> None:
        self._detector, self._learns, self._cache = detector, set(learns), cache
        self._exact = exact
        self._canvases = Canvases(detector.canvases)
        self._pieces = {
            name: Piece(self._direct(inputs), parts)
            for name, (inputs, parts) in detector.pieces().items()
        }
        self._keys: dict[str, str] = {}
        self.supplied = sorted({n for piece in self._direct(reads) for n in self._sources(piece)})
        side = min(map(min, detector.canvases))
        probe: dict[str, Any] = {
            "image": np.random.default_rng(0).integers(256, size=(side, side, 3), dtype=np.uint8),
            "image_size": np.array([side, side], np.int32),
        }
        if detector.takes_boxes:
            probe["given"] = given_boxes(
                _PROBE, (1, 1), (side, side), False, detector.proposer.count
            )
        for name in self.supplied:
            self._open(name, probe)

    def load(self, example: Example, image_digest: str, flipped: bool) -> dict[str, Any]:
        """The supplied pieces of one view, from the cache or else computed and offered to it."""
        size = self._canvases.fit(example.height, example.width).size
        known: dict[str, Any] = {"image_size": np.array(size, np.int32)}

        def fetch(name: str) -> Any:
            if name == "image" and name not in known:
                known[name] = view_pixels(example, flipped, self._canvases)
            elif name == "given" and name not in known:
                original, count = (example.height, example.width), self._detector.proposer.count
                known[name] = given_boxes(self._proposed(example), original, size, flipped, count)
            elif name not in known:
                assert self._cache is not None
                entry = self._entry(name, example, image_digest, flipped)
                known[name] = self._cache.get(self._keys[name], entry)
                if known[name] is None:
                    inputs = {key: fetch(key) for key in ("image_size", *self._pieces[name].inputs)}
                    known[name] = self._compute(name, inputs)
                    self._cache.put(self._keys[name], entry, known[name])
            return known[name]

        return {name: fetch(name) for name in self.supplied}

    def fill(
        self, examples: Sequence[Example], image_digests: Sequence[str], views: Iterable[View]
    ) -> None:
        """Caches these views as far as they fit, so that steps then run at an even pace."""
        cache, names = self._cache, [name for name in self.supplied if name not in _UNCACHED]
        if cache is None or cache.full:
            return
        wanted = ((examples[n], image_digests[n], flipped) for n, flipped in dict.fromkeys(views))
        missing = [
            v
            for v in wanted
            if not all(cache.has(self._keys[n], self._entry(n, *v)) for n in names)
        ]
        for view in progress(missing, "Caching features", unit="image", disable=not missing):
            self.load(*view)
            if cache.full:
                break

    def _direct(self, names: Iterable[str]) -> tuple[str, ...]:
        """Proposals that only restate the given boxes are not worth caching."""
        restated = self._detector.proposer.reads == ("given",)
        return tuple("given" if restated and name == "proposals" else name for name in names)

    def _sources(self, name: str) -> list[str]:
        """The piece itself where it is frozen, or else what it is computed from."""
        if name in _UNCACHED or (self._cache is not None and not self._changes(name)):
            return [name]
        return [source for piece in self._pieces[name].inputs for source in self._sources(piece)]

    def _changes(self, name: str) -> bool:
        if name in _UNCACHED:
            return False
        inputs, parts = self._pieces[name]
        return bool(self._learns & set(parts)) or any(map(self._changes, inputs))

    def _open(self, name: str, probe: dict[str, Any]) -> None:
        if name in probe:
            return
        inputs, parts = self._pieces[name]
        for piece in inputs:
            self._open(piece, probe)
        probe[name] = self._compute(name, {key: probe[key] for key in ("image_size", *inputs)})
        layers = [layer for key, layer in self._detector.parts().items() if key in parts]
        weights = arrays_of(weights_of(self._detector, parts))
        earlier = [self._keys.get(piece) for piece in inputs]
        self._keys[name] = digest([name, earlier, describe(layers), weights, probe[name]])
        assert self._cache is not None
        self._cache.open(self._keys[name])

    def _entry(self, name: str, example: Example, image_digest: str, flipped: bool) -> str:
        view = [image_digest, flipped, self._canvases.fit(example.height, example.width)]
        if self._reads_given(name):
            view.append(proposed_arrays(self._proposed(example)))
        return digest(view)

    def _reads_given(self, name: str) -> bool:
        if name in _UNCACHED:
            return name == "given"
        return any(map(self._reads_given, self._pieces[name].inputs))

    @staticmethod
    def _proposed(example: Example) -> Proposed:
        if example.proposals is None:
            raise UserError(
                f"The model takes its boxes from files, and {example.file_name} has none. Add them"
                " with ctx_tf.data.proposals.with_proposals."
            )
        return example.proposals

    def _compute(self, name: str, inputs: dict[str, Any]) -> Arrays:
        def one_image(inputs: dict[str, Any]) -> Any:
            batch = widen(tf.nest.map_structure(lambda x: x[None], inputs))
            piece = Scene(self._detector, batch).piece(name)
            return {
                key: x[0] if self._exact else _narrow(name, key, x[0]) for key, x in piece.items()
            }

        assert self._cache is not None
        functions, key = self._cache.functions, (self._detector, name, self._exact)
        if key not in functions:
            functions[key] = tf.function(one_image, [element_spec(inputs)], autograph=False)
        return {field: x.numpy() for field, x in functions[key](inputs).items()}


def _narrow(piece: str, key: str, tensor: tf.Tensor) -> tf.Tensor:
    """Features are kept in 16 bits, and boxes and scores as they are."""
    if piece == "features" or key.endswith("features"):
        return tf.cast(tf.clip_by_value(tensor, tf.float16.min, tf.float16.max), tf.float16)
    return tensor


def widen(inputs: Any) -> Any:
    """Cached features back in 32 bits."""
    return tf.nest.map_structure(
        lambda x: tf.cast(x, tf.float32) if x.dtype == tf.float16 else x, inputs
    )
