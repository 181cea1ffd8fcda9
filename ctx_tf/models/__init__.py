"""Trunks, proposers, contexts and the detector."""
