"""Contexts: what the rest of the image says about each box."""
