"""Heads: from pooled features to class scores, boxes and detections."""
