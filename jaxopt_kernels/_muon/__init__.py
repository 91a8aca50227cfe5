"""Muon's step: a kernel advances the momentum, XLA orthogonalises it, and a kernel applies it."""
