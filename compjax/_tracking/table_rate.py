"""The self-tuning rate of a table. The equations are in docs/tables.md."""

import jax
import jax.numpy as jnp

from compjax._markers.kinds import divide, lerp

FIRST = 0.5


def evidence(
    noise: jax.Array,
    innovation: jax.Array,
    magnitude: jax.Array | float,
    votes: jax.Array,
) -> jax.Array:
    """What a batch's revisited entries say about a table's rate, as four sums.

    Args:
        noise: Each observation's sampling variance, or -1 if it is unknown.
        innovation: How far it lay from the entry's estimate.
        magnitude: The size of the statistic.
        votes: Which entries count.
    """
    relative = jnp.minimum(noise / jnp.square(magnitude), 1)
    known = jnp.isfinite(relative)
    terms = jnp.stack(
        [
            noise,
            jnp.square(innovation),
            jnp.where(known, relative, 0),
            known.astype(noise.dtype),
        ],
        -1,
    )
    votes &= (noise >= 0) & jnp.isfinite(terms).all(-1)
    return jnp.where(votes[..., None], terms, 0).reshape(-1, 4).sum(0)


def update(
    evidence: jax.Array, rate: jax.Array, fresh: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Adds a batch's `evidence`, and returns the sums and the table's rate."""
    evidence = jnp.where(
        fresh.any() & jnp.isfinite(fresh).all(), lerp(evidence, fresh, 0.02), evidence
    )
    noise, change, relative, known = jnp.unstack(evidence)
    # The share of the innovations that sampling does not explain is the Kalman gain.
    # But a noisy observation biases its own gradient in proportion to its weight.
    ceiling = jnp.maximum(1 - divide(relative, known), 1 / 3)
    tuned = jnp.clip(1 - divide(noise, change), 1e-3, ceiling)
    return evidence, jnp.where(change > 0, tuned, rate)
