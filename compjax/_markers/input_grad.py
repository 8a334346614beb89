"""Each row's own derivative, for a function with markers in it."""

from collections.abc import Callable
from typing import Any

import jax

from compjax._jaxpr.interpreter import Program
from compjax._jaxpr.marker import Marker
from compjax._jaxpr.primitive import Observation, Parts, bind


def input_grad(
    fn: Callable[[Any], Any], *, has_aux: bool = False
) -> Callable[[Any], Any]:
    """`jax.grad` with the marked statistics held fixed, for use inside a loss.

    One row hardly moves a large data set's statistics, so this gives each row the
    derivative of its own output, as a gradient penalty needs. The result still depends
    on the statistics: they are tracked, and the loss's gradient flows through them.

    Args:
        fn: A function of the rows that returns a scalar, such as a sum of scores.
        has_aux: Whether it returns ``(scalar, aux)``.

    Examples:
        >>> def score(x):
        ...     return compjax.standardize(x, 0, epsilon=0).sum()
        >>> x = jnp.array([1.0, 5.0])
        >>> print(compjax.input_grad(score)(x), jax.grad(score)(x))
        [0.5 0.5] [0. 0.]
    """

    def gradient(x: Any) -> Any:
        program = Program(fn, x)
        _, statistics = program.run(_mark_again, [None] * len(program.markers), x)

        def held(x: Any) -> Any:
            return program.run(lambda _, given, __: (given, None), statistics, x)[0]

        return jax.grad(held, has_aux=has_aux)(x)

    return gradient


def _mark_again(
    marker: Marker, _: Any, seen: Observation[jax.Array]
) -> tuple[Parts, Parts]:
    """A `Handler` that leaves the marker in place, and hands out its value."""
    parts = bind(seen if marker.total is None else seen._replace(weight=None), marker)
    return parts, parts
