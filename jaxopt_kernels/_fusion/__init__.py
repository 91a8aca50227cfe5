"""`fuse`: from any Optax transformation to tapes, and to whatever XLA must keep."""
