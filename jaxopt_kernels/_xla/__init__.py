"""Everything between the public transformations and the native modules."""
