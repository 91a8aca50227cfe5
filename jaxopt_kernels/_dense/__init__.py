"""The operations on whole leaves: the step, the norm and clearing."""
