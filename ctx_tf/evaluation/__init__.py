"""Scores and comparisons of detections."""
