"""Routing in mixtures of experts."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from compjax._markers.functions import mean
from compjax.losses._inputs import prepare


def load_balance(
    probabilities: ArrayLike, top_k: int = 1, *, where: ArrayLike | None = None
) -> jax.Array:
    """``experts * sum(share of tokens * mean probability)``, which is 1 when balanced.

    This is the loss of Fedus et al. (2022), over all data instead of each batch.

    Args:
        probabilities: The router's, of shape ``(..., experts)``.
        top_k: To how many experts, the most probable, each token goes.
        where: A mask over sequences, or over their tokens too.
    """
    where, probabilities = prepare(where, probabilities=probabilities)
    experts, tokens = probabilities.shape[-1], tuple(range(probabilities.ndim - 1))
    if not tokens or not 1 <= top_k <= experts:
        raise ValueError(
            "load_balance needs probabilities of shape (..., tokens, experts), and "
            f"top_k from 1 to experts. Got {probabilities.shape} and top_k={top_k}."
        )
    chosen = jax.nn.one_hot(jax.lax.top_k(probabilities, top_k)[1], experts).mean(-2)
    share = mean(chosen, tokens, where=where)
    return experts * jnp.sum(share * mean(probabilities, tokens, where=where))
