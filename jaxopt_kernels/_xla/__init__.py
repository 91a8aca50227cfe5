"""How an operation gets through JAX and XLA to its kernel. Nothing here knows an optimizer."""
