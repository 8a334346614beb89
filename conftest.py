"""Settings for the tests and for the examples in docstrings."""

import os
from pathlib import Path

import hypothesis
import jax
import jax.numpy as jnp
import optax
import pytest

import compjax

jax.config.update("jax_num_cpu_devices", 4)
# Most of the time goes on compiling programs that are too small to gain from it.
jax.config.update("jax_disable_most_optimizations", True)
# Workers and later runs share what was compiled.
jax.config.update(
    "jax_compilation_cache_dir", str(Path(__file__).parent / ".jax_cache")
)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
os.environ["KERAS_BACKEND"] = "jax"
# A GPU would otherwise multiply float32 matrices with 10 bits of mantissa.
jax.config.update("jax_default_matmul_precision", "highest")

# These modules have no doctests, and need frameworks that may be missing.
collect_ignore = ["compjax/equinox.py", "compjax/linen.py", "compjax/nnx.py"]

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(compjax=compjax, jax=jax, jnp=jnp, optax=optax)
