"""The maths in jnp. It checks the kernels, and runs wherever there is no kernel."""
