"""Running the frozen steps of the forward pass once an image, and not once a training step."""

import functools
import math
from collections.abc import Callable, Collection, Iterable
from typing import Any

import tensorflow as tf

from ctx_tf.data.canvas import Inputs
from ctx_tf.data.digests import digest
from ctx_tf.data.inputs import input_specs
from ctx_tf.data.pipeline import read_ahead
from ctx_tf.data.views import View, Views
from ctx_tf.inference.runner import trace
from ctx_tf.layers.base import describe
from ctx_tf.models import Detector, ForwardPass
from ctx_tf.models.storage import arrays_of, weights_of
from ctx_tf.progress import progress
from ctx_tf.training.cache import FeatureCache
from ctx_tf.training.int8_trunks import Int8Trunks
from ctx_tf.training.packing import leaves, pack, unpack

_ALWAYS = ("image_size", "original_size", "truth")
_FROM_THE_EXAMPLE = (*_ALWAYS, "image", "external_boxes")
_PROBED_VIEWS = 4


class FrozenSteps:
    """Supplies the inputs for some work: the latest steps of the pass that it leaves unchanged.

    It does the work once on a small sample image, and sees which steps that reads, and which they
    read in turn. A step's key covers the settings and weights behind it, and its value for the
    sample, which catches changes to the code. An entry's name covers the image's bytes, and its
    boxes where the step reads them.

    Args:
        work: Reads from a forward pass all that a loss or a score needs.
        learns: The parts that change meanwhile.
        cache: None supplies pixels, and leaves every step to the work.
        true_boxes: As in `Detector.forward`.
        exact: As scoring does: keep features in 32 bits and not in 16, and run no trunk in int8.

    Attributes:
        specs: Of what `load` gives.
        postponed: The views that `fill` left for `load` to cache.
    """

    def __init__(
        self,
        detector: Detector,
        work: Callable[[ForwardPass], Any],
        cache: FeatureCache | None,
        learns: Collection[str] = (),
        true_boxes: bool = False,
        exact: bool = False,
    ) -> None:
        self._detector, self._cache, self._learns = detector, cache, set(learns)
        self._true_boxes, self._exact = true_boxes, exact
        self._specs = input_specs(detector.proposer.count)
        self._keys: dict[str, str] = {}
        self._int8 = Int8Trunks() if exact or cache is None else cache.int8_trunks
        self._kept: set[str] = set()
        self.postponed: set[View] = set()
        self._part_digest = functools.cache(self._digest_of)
        if cache is None:
            names = ["image", "external_boxes"] if detector.takes_boxes else ["image"]
        else:
            sample = detector.sample_inputs() | {"seeds": tf.zeros([1, 2], tf.int32)}
            self._sample = detector.forward(sample, true_boxes)
            work(self._sample)
            names = self._sources(self._sample.reads)
            for name in names:
                self._open(name)
            self._kept = self._keys.keys() & set(names) - {"features"}  # Until `fill` says so.
            for name in self._kept:
                cache.open(self._keys[name])
        self.specs = {name: self._specs[name] for name in (*_ALWAYS, *names)}

    def load(self, views: Views, view: View, rows: int) -> Inputs:
        """One view's inputs. Steps come from the cache, or are computed and offered to it."""
        known = self._fetch(views, view, self.specs, () if views.are_fresh else self._kept)
        self.postponed.discard(view)
        return {name: known[name] for name in self.specs.keys() - {"truth"}} | {
            "truth": views.truth(view, rows)
        }

    def forward(self, batch: Inputs) -> ForwardPass:
        """The pass over a batch of what `load` gave."""
        stored = batch.keys() & self._keys
        steps = {name: unpack(batch[name], self._sample[name]) for name in stored}
        return self._detector.forward(batch | steps, self._true_boxes)

    def fill(self, views: Views, wanted: Iterable[View]) -> None:
        """Caches these views as far as they fit, so that steps then run at an even pace.

        The steps in between, such as the trunk's maps, are kept only where they take little room.
        Augmented views are many, so they wait until they are loaded, and the run starts at once.
        """
        cache, names = self._cache, self.specs.keys() & self._keys
        if cache is None or cache.full or views.are_fresh:
            return
        if "last_features" in names and self._regions_are_stored():
            self._open("regions")  # The next stage would run the trunk again for them.
            names.add("regions")
        missing = [
            view
            for view in dict.fromkeys(wanted)
            if not all(self._has(name, views, view) for name in names)
        ]
        if not missing:
            return
        probed = missing[:: math.ceil(len(missing) / _PROBED_VIEWS)]
        sizes = dict.fromkeys(self._keys, 0.0)
        for view in probed:
            known = self._fetch(views, view, names, ())
            for name in known.keys() & sizes:
                if not self._has(name, views, view):
                    size = sum(array.nbytes for array in known[name].values())
                    sizes[name] += size * len(missing) / len(probed)
        self._kept = names | cache.make_way(sum(map(sizes.pop, names)), sizes)
        for name in self._kept:
            cache.open(self._keys[name])
        if views.augmentation:
            self.postponed = set(missing)
            return
        fetch = functools.partial(self._fetch, views, names=names, kept=self._kept)
        loaded = read_ahead(fetch, missing, lambda _: 0)
        for _ in progress(loaded, "Caching features", total=len(missing), unit="image"):
            if cache.full:
                break

    def _has(self, name: str, views: Views, view: View) -> bool:
        assert self._cache is not None
        return self._cache.has(self._keys[name], self._entry(name, views, view))

    def _regions_are_stored(self) -> bool:
        _ = self._sample.regions  # That shows what they are computed from.
        return self._is_stored("regions")

    def _fetch(
        self, views: Views, view: View, names: Iterable[str], kept: Collection[str]
    ) -> Inputs:
        """The named inputs, and what had to be computed for them. `kept` steps are stored."""
        known = views.sizes(view)

        def fetch(name: str) -> Any:
            if name in known:
                return known[name]
            if name == "image":
                known[name] = views.image(view)
            elif name in _FROM_THE_EXAMPLE:
                known[name] = self._boxes(name, views, view)
            else:
                assert self._cache is not None
                entry = self._entry(name, views, view)
                known[name] = self._cache.get(self._keys[name], entry)
                if known[name] is None:
                    inputs = {key: fetch(key) for key in self._inputs_of(name)}
                    batch = self._function(name)(tf.nest.map_structure(lambda x: x[None], inputs))
                    known[name] = {key: x.numpy()[0] for key, x in batch.items()}
                    if name in kept:
                        self._cache.put(self._keys[name], entry, known[name])
            return known[name]

        for name in {*names} - {"truth"}:
            fetch(name)
        return known

    def _sources(self, names: Iterable[str]) -> list[str]:
        """Each step itself where it is cached and frozen, or else what it is computed from."""
        found = set()
        for name in names:
            if name in _FROM_THE_EXAMPLE or self._is_stored(name):
                found.add(name)
            else:
                found.update(self._sources(self._sample.steps[name].reads))
        return sorted(found)

    def _is_stored(self, name: str) -> bool:
        steps = self._behind(name) & self._sample.steps.keys()
        changes = any(self._learns.intersection(self._sample.steps[s].parts) for s in steps)
        changes |= self._true_boxes and "regions" in steps
        return self._sample.steps[name].cached and not changes

    def _behind(self, name: str) -> set[str]:
        """A step, and all steps and inputs that it depends on."""
        reads = () if name in _FROM_THE_EXAMPLE else self._sample.steps[name].reads
        return {name}.union(*map(self._behind, reads))

    def _inputs_of(self, name: str) -> list[str]:
        return self._sources({"image_size", *self._sample.steps[name].reads})

    def _open(self, name: str) -> None:
        if name in _FROM_THE_EXAMPLE or name in self._keys:
            return
        assert self._cache is not None
        for earlier in self._inputs_of(name):
            self._open(earlier)
        steps = self._behind(name) & self._sample.steps.keys()
        parts = sorted({part for step in steps for part in self._sample.steps[step].parts})
        contexts = describe([c for c in self._detector.contexts if c.name in steps])
        values = list(leaves(self._sample[name]).values())
        precision = self._bits("features"), [trunk.name for trunk in self._int8.trunks]
        self._keys[name] = digest(
            [name, precision, list(map(self._part_digest, parts)), contexts, values]
        )
        traced = self._function(name).get_concrete_function().structured_outputs
        self._specs[name] = {key: tf.TensorSpec(x.shape[1:], x.dtype) for key, x in traced.items()}

    def _digest_of(self, part: str) -> str:
        weights = arrays_of(weights_of(self._detector, [part]))
        return digest([describe(self._detector.parts().get(part)), weights])

    def _entry(self, name: str, views: Views, view: View) -> str:
        read = sorted(self._behind(name) & {"truth", "external_boxes"})
        boxes = [self._boxes(kind, views, view) for kind in read]
        return digest([views.identity(view), boxes])

    def _boxes(self, name: str, views: Views, view: View) -> Any:
        if name == "truth":
            return views.truth(view, views.rows([view]))
        return views.external_boxes(view, self._detector.proposer.count)

    def _function(self, name: str) -> Any:
        """Computes a step for a batch of one. Later stages use the same graph."""

        def compute(batch: Inputs) -> dict[str, tf.Tensor]:
            with self._int8.in_use():
                return pack(name, self.forward(batch)[name], self._bits(name))

        assert self._cache is not None
        functions, key = self._cache.functions, (self._detector, name, self._exact)
        if key not in functions:
            functions[key] = trace(compute, {n: self._specs[n] for n in self._inputs_of(name)}, 1)
        return functions[key]

    def _bits(self, step: str) -> int:
        """For a step's features. The maps of a trunk that runs in int8 need no more than that."""
        if self._exact:
            return 32
        return 8 if step == "features" and self._detector.trunk in self._int8.trunks else 16
