"""Proposers: the candidate boxes of an image."""
