"""Trunks: uint8 images [B, H, W, 3] to feature maps, finest first."""
