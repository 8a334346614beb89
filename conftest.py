"""Settings for the tests and for the examples in docstrings."""

import jax
import jax.numpy as jnp
import optax
import pytest

import compjax

jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(compjax=compjax, jax=jax, jnp=jnp, optax=optax)
