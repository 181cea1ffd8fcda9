"""Paints the things in generated scenes. A painter of a labelled thing returns its box."""

import colorsys
import io
import math
from dataclasses import dataclass
from random import Random

from PIL import Image, ImageDraw

HEIGHT, WIDTH = 192, 256
SUPERSAMPLING = 3

Point = tuple[float, float]
Box = tuple[float, float, float, float]
Colour = tuple[int, int, int]

INK: Colour = (35, 35, 42)
WHITE: Colour = (250, 250, 246)
SKINS: tuple[Colour, ...] = ((250, 208, 176), (226, 170, 126), (176, 120, 80), (120, 78, 52))
HAIRS: tuple[Colour, ...] = ((40, 30, 28), (100, 60, 30), (200, 150, 60), (150, 60, 30))
ARM = 0.25
"""From shoulder to the middle of the hand, as a share of the person's height."""


class Canvas:
    """Smooth shapes in the pixels of the finished image. Each returns the box that it covers."""

    def __init__(self, colour: Colour) -> None:
        self._image = Image.new("RGB", (WIDTH * SUPERSAMPLING, HEIGHT * SUPERSAMPLING), colour)
        self._draw = ImageDraw.Draw(self._image)

    def block(self, box: Box, colour: Colour, radius: float = 0) -> Box:
        self._draw.rounded_rectangle(_fine(box), round(radius * SUPERSAMPLING), colour)
        return box

    def oval(self, box: Box, colour: Colour) -> Box:
        self._draw.ellipse(_fine(box), colour)
        return box

    def disc(self, centre: Point, radius: float, colour: Colour) -> Box:
        return self.oval(around(centre, 2 * radius, 2 * radius), colour)

    def stroke(self, start: Point, end: Point, width: float, colour: Colour) -> Box:
        self._draw.line(_fine((*start, *end)), colour, round(width * SUPERSAMPLING))
        return union(self.disc(start, width / 2, colour), self.disc(end, width / 2, colour))

    def png(self) -> bytes:
        file = io.BytesIO()
        self._image.reduce(SUPERSAMPLING).save(file, "PNG", compress_level=1)
        return file.getvalue()


@dataclass(frozen=True)
class Figure:
    """A standing person. `x` and `y` are the middle of the body."""

    x: float
    y: float
    height: float

    def at(self, right: float, down: float) -> Point:
        """The point at an offset from the middle, in units of height."""
        return self.x + right * self.height, self.y + down * self.height

    def along_arm(self, side: int, angle: float, length: float) -> Point:
        """The point `length` heights from the left (-1) or right (1) shoulder, `angle` upward."""
        return self.at(side * (0.08 + length * math.cos(angle)), -0.12 - length * math.sin(angle))


def around(centre: Point, width: float, height: float) -> Box:
    x, y = centre
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def union(*boxes: Box) -> Box:
    x1, y1, x2, y2 = zip(*boxes, strict=True)
    return min(x1), min(y1), max(x2), max(y2)


def _fine(coordinates: Box) -> list[int]:
    return [round(value * SUPERSAMPLING) for value in coordinates]


def _inset(box: Box, by: float) -> Box:
    return box[0] + by, box[1] + by, box[2] - by, box[3] - by


def _colour(rng: Random, hue: Point, saturation: Point, value: Point) -> Colour:
    """A colour drawn evenly from the given ranges."""
    rgb = colorsys.hsv_to_rgb(rng.uniform(*hue) % 1, rng.uniform(*saturation), rng.uniform(*value))
    return round(255 * rgb[0]), round(255 * rgb[1]), round(255 * rgb[2])


def _mix(a: Colour, b: Colour, share: float) -> Colour:
    red, green, blue = (round(x + (y - x) * share) for x, y in zip(a, b, strict=True))
    return red, green, blue


def room(rng: Random, desk_top: float) -> Canvas:
    """A wall with a few things on it, and a desk that runs the image's whole width."""
    wall = _colour(rng, (0, 1), (0.04, 0.16), (0.8, 0.95))
    canvas = Canvas(wall)
    for hook in rng.sample(range(24, WIDTH - 20, 42), rng.randint(1, 3)):
        centre = (hook + rng.uniform(-4, 4), rng.uniform(18, max(18, desk_top - 52)))
        rng.choice((_picture, _shelf))(canvas, rng, centre, wall)
    wood = _colour(rng, (0.05, 0.11), (0.2, 0.42), (0.45, 0.66))
    canvas.block((0, desk_top, WIDTH, HEIGHT), wood)
    canvas.block((0, desk_top, WIDTH, desk_top + 2), _mix(wood, INK, 0.3))
    for _ in range(14):
        x, y = rng.uniform(-60, WIDTH), rng.uniform(desk_top + 4, HEIGHT)
        grain = _mix(wood, rng.choice((INK, WHITE)), 0.08)
        canvas.block((x, y, x + rng.uniform(40, 120), y + 0.7), grain)
    return canvas


def _picture(canvas: Canvas, rng: Random, centre: Point, wall: Colour) -> None:
    box = canvas.block(around(centre, rng.uniform(18, 28), rng.uniform(20, 28)), WHITE)
    x1, y1, x2, y2 = canvas.block(_inset(box, 2), _mix(wall, INK, 0.15))
    canvas.block((x1, (y1 + 2 * y2) / 3, x2, y2), _colour(rng, (0.2, 0.4), (0.3, 0.4), (0.6, 0.7)))
    canvas.disc((rng.uniform(x1 + 4, x2 - 4), y1 + 5), 2.5, (240, 228, 160))


def _shelf(canvas: Canvas, rng: Random, centre: Point, wall: Colour) -> None:
    x, y = centre[0], centre[1] + 10
    for book in range(rng.randint(3, 6)):
        left = x - 14 + 4.6 * book
        cover = _colour(rng, (0, 1), (0.2, 0.4), (0.55, 0.8))
        canvas.block((left, y - rng.uniform(11, 18), left + 3.8, y), cover)
    canvas.block((x - 17, y, x + 17, y + 2), _mix(wall, INK, 0.5))


def monitor(canvas: Canvas, rng: Random, foot: Point, width: float, blue: bool) -> Box:
    x, y = foot
    case = _colour(rng, (0.6, 0.7), (0, 0.15), (0.1, 0.22))
    canvas.block((x - 3, y - 11, x + 3, y - 1), _mix(case, WHITE, 0.15))
    base = canvas.block((x - width / 5, y - 3, x + width / 5, y), case, 1.4)
    frame = canvas.block((x - width / 2, y - 9 - 0.64 * width, x + width / 2, y - 9), case, 2.5)
    hue, value = ((0.6, 0.65), (0.55, 0.65)) if blue else ((0.09, 0.12), (0.95, 1))
    glow = _colour(rng, hue, (0.8, 0.95), value)
    x1, y1, x2, y2 = canvas.block(_inset(frame, 2.5), glow)
    for row in range(int(y2 - y1 - 4) // 6):
        top, end = y1 + 4 + 6 * row, x1 + rng.uniform(0.3, 0.85) * (x2 - x1)
        canvas.block((x1 + 4, top, end, top + 1.3), _mix(glow, WHITE, 0.55))
    return union(base, frame)


def keyboard(canvas: Canvas, rng: Random, centre: Point) -> Box:
    case, key = rng.choice(((INK, (170, 172, 180)), (WHITE, (120, 124, 135))))
    box = canvas.block(around(centre, rng.uniform(40, 50), rng.uniform(16, 20)), case, 2)
    x1, y1, x2, y2 = _inset(box, 2)
    across, down = (x2 - x1) / 8, (y2 - y1) / 3
    keys = [(column, row, 1) for row in (0, 1) for column in range(8)]
    for column, row, span in [*keys, (0, 2, 1), (1, 2, 6), (7, 2, 1)]:
        left, top = x1 + column * across, y1 + row * down
        canvas.block(_inset((left, top, left + span * across, top + down), 0.7), key)
    return box


def look_alike(canvas: Canvas, rng: Random, centre: Point) -> Box:
    """A mouse or a coaster: this function is not told which."""
    box = canvas.oval(around(centre, rng.uniform(14, 18), rng.uniform(14, 18)), INK)
    colour = _colour(rng, rng.choice(((0.16, 0.42), (0.78, 0.98))), (0.15, 0.6), (0.92, 1))
    canvas.oval(_inset(box, 1), colour)
    canvas.oval(_inset(box, 3.5), _mix(colour, INK, 0.25))
    canvas.oval(_inset(box, 4.5), _mix(colour, WHITE, 0.5))
    return box


def field(rng: Random, horizon: float) -> Canvas:
    """Sky with clouds, far hills and trees, and mown grass."""
    sky = _colour(rng, (0.53, 0.61), (0.3, 0.55), (0.88, 1))
    grass = _colour(rng, (0.22, 0.34), (0.45, 0.65), (0.58, 0.76))
    canvas = Canvas(sky)
    for top in range(4, int(horizon), 4):
        canvas.block((0, top, WIDTH, top + 4), _mix(sky, WHITE, 0.6 * top / horizon))
    for _ in range(rng.randint(1, 3)):
        x, y, size = rng.uniform(0, WIDTH), rng.uniform(8, horizon - 35), rng.uniform(26, 44)
        canvas.oval(around((x, y), size, size / 4), _mix(sky, WHITE, 0.8))
        canvas.oval(around((x - 2, y - size / 9), size / 2, size / 3.5), _mix(sky, WHITE, 0.8))
    for _ in range(3):
        hill = around((rng.uniform(0, WIDTH), horizon), rng.uniform(90, 200), rng.uniform(14, 40))
        canvas.oval(hill, _mix(grass, sky, rng.uniform(0.45, 0.7)))
    for _ in range(rng.randint(0, 4)):
        x, size = rng.uniform(0, WIDTH), rng.uniform(9, 15)
        canvas.block((x - 1, horizon - 8, x + 1, horizon), (120, 105, 90))
        canvas.oval(around((x, horizon - size), size, 1.5 * size), _mix(grass, (50, 100, 100), 0.6))
    for stripe in range(7):
        top, bottom = (horizon + (HEIGHT - horizon) * (s / 7) ** 1.5 for s in (stripe, stripe + 1))
        canvas.block((0, top, WIDTH, bottom), _mix(grass, INK, 0.07 * (stripe % 2)))
    for _ in range(12):
        x, y = rng.uniform(0, WIDTH), rng.uniform(horizon + 5, HEIGHT)
        canvas.block((x, y, x + 1, y + 1), rng.choice((WHITE, (245, 225, 110))))
    return canvas


def person(canvas: Canvas, rng: Random, figure: Figure, arms: dict[int, float]) -> Box:
    """`arms` gives the angle of the left (-1) and the right (1) arm."""
    at, height = figure.at, figure.height
    skin, hair = rng.choice(SKINS), rng.choice(HAIRS)
    shirt = _colour(rng, (0.68, 1.06), (0.65, 0.9), (0.7, 0.95))
    trousers = _colour(rng, (0.55, 0.75), (0.2, 0.7), (0.2, 0.45))
    stance = rng.uniform(0.07, 0.13)
    parts = []
    for side, angle in arms.items():
        canvas.stroke(at(side * 0.055, 0.16), at(side * stance, 0.44), 0.1 * height, trousers)
        shoe = at(side * stance, 0.47), at(side * (stance + 0.05), 0.47)
        parts.append(canvas.stroke(*shoe, 0.06 * height, INK))
        shoulder, cuff, hand = (figure.along_arm(side, angle, s * ARM) for s in (0, 0.75, 1))
        parts.append(canvas.stroke(shoulder, cuff, 0.09 * height, shirt))
        parts.append(canvas.disc(hand, 0.042 * height, skin))
    canvas.block((*at(-0.11, -0.19), *at(0.11, 0.17)), shirt, 0.05 * height)
    canvas.block((*at(-0.11, 0), *at(0.11, 0.04)), _mix(shirt, WHITE, 0.75))
    parts.append(canvas.oval((*at(-0.15, -0.5), *at(0.15, -0.24)), hair))
    canvas.oval((*at(-0.125, -0.42), *at(0.125, -0.18)), skin)
    for side in arms:
        canvas.disc(at(side * 0.05, -0.32), 0.014 * height, INK)
    canvas.stroke(at(-0.025, -0.245), at(0.025, -0.245), 0.8, _mix(skin, INK, 0.55))
    return union(*parts)


def bat(canvas: Canvas, rng: Random, hand: Point, side: int) -> Box:
    """A bat that slants down and outward from the hand."""
    angle, length = rng.uniform(0.6, 0.95), rng.uniform(24, 29)
    wood = _colour(rng, (0.08, 0.13), (0.45, 0.7), (0.92, 1))
    across, down = side * length * math.cos(angle), length * math.sin(angle)
    points = [(hand[0] + across * step / 5, hand[1] + down * step / 5) for step in range(6)]
    widths = (2.4, 2.8, 4, 5.2, 6)
    parts = [
        canvas.stroke(points[step], points[step + 1], width + rim, colour)
        for rim, colour in ((1.8, INK), (0, wood))
        for step, width in enumerate(widths)
    ]
    return union(*parts)


def ball(canvas: Canvas, centre: Point, size: float, colour: Colour) -> Box:
    x, y = centre
    box = canvas.disc(centre, size / 2, INK)
    canvas.oval(_inset(box, 1), colour)
    canvas.disc(centre, size / 8, INK)
    for turn in range(5):
        angle = math.tau * (turn / 5 - 0.25)
        spot = (x + 0.39 * size * math.cos(angle), y + 0.39 * size * math.sin(angle))
        canvas.disc(spot, size / 11, INK)
    return box
