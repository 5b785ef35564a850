"""Whole PyTorch models, stock and patched."""
