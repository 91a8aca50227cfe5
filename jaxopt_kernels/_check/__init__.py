"""`python -m jaxopt_kernels --check`: what the kernels do on this machine."""
