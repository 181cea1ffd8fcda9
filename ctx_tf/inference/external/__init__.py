"""Boxes that come with the images: proposals, or another detector's results."""
