"""Stages, the training loop and its checkpoints."""
