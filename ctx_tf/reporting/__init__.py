"""Drawings and reports."""
