"""ImageNet's RGB statistics, from 0 to 255."""

MEAN = (123.675, 116.28, 103.53)
DEVIATION = (58.395, 57.12, 57.375)
PADDING = tuple(map(round, MEAN))
"""The colour of a canvas where its image ends."""
