"""Keeping a state in host memory or in files, and checkpoints of it."""
