"""Muon: the step between whose two kernels XLA orthogonalises each matrix."""
