import hypothesis
import jax
import pytest

from jaxopt_kernels._xla import native

jax.config.update("jax_num_cpu_devices", 4)

hypothesis.settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    phases=[
        hypothesis.Phase.explicit,
        hypothesis.Phase.generate,
    ],  # Shrinking compiles for minutes.
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("quick")


@pytest.fixture(params=native.cpu.supported_instruction_sets())
def instruction_set(request):
    from helpers import using_instruction_set

    with using_instruction_set(request.param):
        yield request.param
