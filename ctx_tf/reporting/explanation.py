"""One picture of why an image got its scores.

S detections that it follows, T context regions, P people, A add-on classes.
"""

import io
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from string import ascii_uppercase
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray
from PIL import Image

from ctx_tf.reporting.marks import Colour, Mark, draw_marks, font_file, short

LIKELY = 0.3
"""Add-ons that are predicted with this confidence are drawn. Failing that, the likeliest is."""
_MOST_GUESSES, _MOST_HEATMAPS, _COLUMNS = 8, 5, 3
_PANEL_INCHES, _TITLE_INCHES, _DOTS_AN_INCH = 5.0, 0.5, 128
_BLUE, _GREEN, _RED = (110, 175, 255), (60, 220, 90), (255, 95, 85)
_SUBJECT_COLOURS = ((255, 170, 0), (0, 200, 215), (240, 110, 220), (130, 205, 40), (175, 150, 255))

Panel = Callable[[Axes], None]


class RegionSteps(NamedTuple):
    boxes: Any
    """[T, 4] the context regions in the order in which they are added, the whole image first."""
    valid: Any
    scores: Any
    """[S, 1 + T] with none of the regions, then with each further one."""


class AddOnGuesses(NamedTuple):
    people: Any
    """[P, 4]."""
    confidences: Any
    """[P, A], and 0 for padding."""
    first: Any
    """[P, A, 4] the first step's boxes."""
    final: Any
    heat: Any
    """[rows, columns, A] the heatmaps over the image, from 0 to 1."""


@dataclass(frozen=True, eq=False)
class Explanation:
    """All boxes are in the frame of `pixels`, the image at the size at which the model saw it."""

    pixels: NDArray[np.uint8]
    boxes: NDArray[np.floating]
    """[S, 4]."""
    names: Sequence[str]
    first_scores: NDArray[np.floating]
    scores: NDArray[np.floating]
    threshold: float
    steps: RegionSteps | None = None
    guesses: AddOnGuesses | None = None
    add_ons: Sequence[str] = ()


def draw_explanation(explanation: Explanation) -> Image.Image:
    """A panel for the scores, and those of each context that the model has."""
    panels = list(_panels(explanation))
    columns, rows = min(len(panels), _COLUMNS), math.ceil(len(panels) / _COLUMNS)
    height, width = explanation.pixels.shape[:2]
    row_inches = _PANEL_INCHES * min(max(height / width, 0.6), 1.5) + _TITLE_INCHES
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}):
        figure = Figure((columns * _PANEL_INCHES, rows * row_inches), layout="constrained")
        for place, panel in enumerate(panels, 1):
            panel(figure.add_subplot(rows, columns, place))
        figure.savefig(buffer := io.BytesIO(), format="tiff", dpi=_DOTS_AN_INCH)
    return Image.open(buffer).convert("RGB")


def _panels(explanation: Explanation) -> Iterator[Panel]:
    yield partial(_changes, explanation)
    if (steps := explanation.steps) is not None:
        yield partial(_regions, explanation, steps)
        yield partial(_curves, explanation, steps)
    if (guesses := explanation.guesses) is not None:
        pairs = _likely_pairs(guesses.confidences)
        yield partial(_two_steps, explanation, guesses, pairs)
        for kind in list(dict.fromkeys(kind for _, kind in pairs))[:_MOST_HEATMAPS]:
            yield partial(_heatmap, explanation, guesses.heat[..., kind], explanation.add_ons[kind])


def _likely_pairs(confidences: NDArray[np.floating]) -> list[tuple[int, int]]:
    """(person, add-on class), likeliest first."""
    likely = (confidences >= min(LIKELY, float(confidences.max()))) & (confidences > 0)
    return [(p, a) for p, a in np.argwhere(likely)[np.argsort(-confidences[likely])].tolist()]


def _subjects(explanation: Explanation) -> list[tuple[str, Colour]]:
    styles = zip(explanation.names, ascii_uppercase, _SUBJECT_COLOURS, strict=False)
    return [(f"{letter}: {short(name)}", colour) for name, letter, colour in styles]


def _changes(explanation: Explanation, axes: Axes) -> None:
    scores = zip(_subjects(explanation), explanation.first_scores, explanation.scores, strict=True)
    marks = [Mark(colour, f"{text} {old:.2f} → {new:.2f}") for (text, colour), old, new in scores]
    title = "The scores that moved most: first pass → final" if marks else "No detections"
    _show(axes, draw_marks(explanation.pixels, explanation.boxes, marks), title)


def _regions(explanation: Explanation, steps: RegionSteps, axes: Axes) -> None:
    boxes = steps.boxes[steps.valid]
    marks = [Mark(_BLUE, str(place)) for place in range(1, len(boxes) + 1)]
    title = "Context regions (1 is the whole image)"
    _show(axes, draw_marks(explanation.pixels, boxes, marks), title)


def _curves(explanation: Explanation, steps: RegionSteps, axes: Axes) -> None:
    count = int(steps.valid.sum())
    for (text, colour), scores in zip(_subjects(explanation), steps.scores, strict=True):
        axes.plot(scores[: count + 1], "o-", color=np.divide(colour, 255), label=text, markersize=4)
    axes.axhline(explanation.threshold, color="grey", linestyle=":", label="threshold")
    axes.set(xlim=(-0.3, count + 0.3), ylim=(0, 1.02), xlabel="Regions used", ylabel="Score")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(prop=_font_for("".join(explanation.names) + "threshold", 9), ncols=2)
    axes.set_title("Scores as context regions are added", fontsize=11)


def _two_steps(
    explanation: Explanation, guesses: AddOnGuesses, pairs: list[tuple[int, int]], axes: Axes
) -> None:
    """Fig. 2, with a line from each final box to its person."""
    pairs = pairs[:_MOST_GUESSES]
    people = list(dict.fromkeys(person for person, _ in pairs))
    drawn = []
    for pair in pairs:
        text = f"{short(explanation.add_ons[pair[1]])} {guesses.confidences[pair]:.2f}"
        drawn.append(
            (guesses.final[pair], Mark(_RED, text, 2 * len(pairs) + people.index(pair[0])))
        )
    drawn += [(guesses.first[pair], Mark(_GREEN)) for pair in pairs]
    drawn += [(guesses.people[person], Mark(_BLUE)) for person in people]
    boxes, marks = np.array([box for box, _ in drawn]), [mark for _, mark in drawn]
    title = "Expected add-ons: step 1 green, step 2 red"
    _show(axes, draw_marks(explanation.pixels, boxes, marks), title if pairs else "No people")


def _heatmap(explanation: Explanation, heat: NDArray[np.floating], name: str, axes: Axes) -> None:
    height, width = explanation.pixels.shape[:2]
    grey = Image.fromarray(explanation.pixels).convert("L").convert("RGB")
    _show(axes, grey, f"Heatmap: {short(name)} (peak {heat.max():.2f})")
    extent = (-0.5, width - 0.5, height - 0.5, -0.5)
    axes.imshow(heat, "inferno", vmin=0, vmax=1, alpha=0.7, extent=extent, interpolation="bilinear")


def _show(axes: Axes, picture: Image.Image, title: str) -> None:
    axes.imshow(picture)
    axes.set_axis_off()
    axes.set_title(title, fontproperties=_font_for(title, 11))


def _font_for(text: str, size: int) -> FontProperties:
    return FontProperties(fname=font_file(frozenset(text)), size=size)
