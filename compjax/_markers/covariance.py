"""The `covariance` marker and its kind."""

import dataclasses
import math
from collections.abc import Callable, Hashable
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from compjax._jaxpr import axes
from compjax._jaxpr.marker import Marker
from compjax._jaxpr.primitive import SCOPE, Observation, Parts
from compjax._markers.kinds import Kind, Moments, Values, lerp, spread
from compjax._markers.rates import Rate
from compjax._markers.reduction import as_mask, pool_and_mark, statistic_of, widen


class Covariance(NamedTuple):
    """The result of `covariance`. All are those of the population.

    Attributes:
        matrix: The covariance of each feature of ``x`` with each of ``y``.
        mean_x: The mean of each feature of ``x``.
        variance_x: Its variance.
        mean_y: The mean of each feature of ``y``.
        variance_y: Its variance.
    """

    matrix: jax.Array
    mean_x: jax.Array
    variance_x: jax.Array
    mean_y: jax.Array
    variance_y: jax.Array

    def correlation(self, epsilon: float = 0.0) -> jax.Array:
        """Pearson's correlations, with ``epsilon`` added to each variance."""
        variances = self.variance_x, self.variance_y
        x, y = (jax.lax.rsqrt(variance + epsilon) for variance in variances)
        return self.matrix * jnp.outer(x, y).reshape(self.matrix.shape)


def _outer(x: jax.Array, y: jax.Array) -> jax.Array:
    return x[..., :, None] * y[..., None, :]


def _shifts(a: Parts, b: Parts) -> jax.Array:
    """The outer product of the differences between two statistics' means."""
    return _outer(a[1] - b[1], a[3] - b[3])


def _sides(method: Callable[..., Parts], *statistics: Parts) -> Parts:
    """Applies a method of `Moments` to the moments of ``x``, then to those of ``y``."""
    x, y = (method(*(s[i : i + 2] for s in statistics)) for i in (1, 3))
    return *x, *y


@dataclasses.dataclass(frozen=True)
class CrossCovariance(Kind):
    """The parts of `Covariance`, combined by the law of total covariance."""

    side: Moments
    label: ClassVar[str] = "cross_covariance"

    def pool(self, seen: Parts, shards: Values) -> Parts:
        pooled = seen[0], *_sides(lambda s: self.side.pool(s, shards), seen)
        return shards.mean(seen[0] + _shifts(seen, pooled)), *pooled[1:]

    def blend(self, old: Parts, seen: Parts, gain: jax.Array) -> Parts:
        between = spread(gain * (1 - gain), old[0]) * _shifts(seen, old)
        sides = _sides(lambda a, b: self.side.blend(a, b, gain), old, seen)
        return lerp(old[0], seen[0], gain) + between, *sides

    def linearize(self, seen: Parts, estimate: Parts) -> Parts:
        sides = _sides(self.side.linearize, seen, estimate)
        return seen[0] + _shifts(seen, estimate), *sides

    def per_unit(self, estimate: Parts) -> Parts:
        sides = _sides(self.side.per_unit, estimate)
        return _outer(sides[0], sides[2]), *sides

    def present(self, parts: Parts) -> Covariance:
        return Covariance(*parts)


@dataclasses.dataclass(frozen=True)
class OwnCovariance(CrossCovariance):
    """The same, of one array with itself."""

    label: ClassVar[str] = "covariance"


@jax.named_scope(SCOPE)
def covariance(
    x: ArrayLike,
    y: ArrayLike | None = None,
    *,
    where: ArrayLike | None = None,
    epsilon: float = 1e-5,
    name: str | None = None,
    rate: Rate | None = None,
    axis_name: Hashable | None = None,
) -> Covariance:
    """Marks a covariance matrix over the data set, with both means and variances.

    They are tracked as one statistic, so their errors cancel in a correlation. The
    other arguments are those of `moments`.

    Args:
        x: Of shape ``(rows, *features)``.
        y: The same rows, with features of its own. By default ``x``.
        where: One boolean for each row. Unselected rows may be anything, NaN included.

    Returns:
        A `Covariance` in at least float32. Its matrix has the feature axes of ``x``,
        then those of ``y``.

    Examples:
        >>> x, y = jnp.array([1.0, 2.0, 3.0, 6.0]), jnp.array([0.0, 0.0, 1.0, 1.0])
        >>> found = compjax.covariance(x, y)
        >>> print(found.matrix, f"{found.correlation():.3f}")
        0.75 0.802
    """
    side = Moments(epsilon)
    kind = OwnCovariance(side) if y is None else CrossCovariance(side)
    x, y = widen(x), widen(x if y is None else y)
    if not x.ndim or x.shape[:1] != y.shape[:1]:
        raise ValueError(
            "covariance needs x and y with the same rows on axis 0, but got the shapes "
            f"{x.shape} and {y.shape}. Transpose arrays whose rows are on another axis."
        )
    if jnp.iscomplexobj(x) or jnp.iscomplexobj(y):
        raise TypeError("covariance needs real arrays. Stack .real and .imag.")
    rows, dtype = x.shape[0], jnp.promote_types(x.dtype, y.dtype)
    mask = weight = None
    if where is not None:
        if jnp.shape(where) not in ((), (rows,), (rows, 1)):
            raise ValueError(
                f"`where` has shape {jnp.shape(where)}, but covariance selects whole "
                f"rows. Pass one boolean for each of the {rows}."
            )
        mask = as_mask(jnp.reshape(where, (-1, 1)), (rows, 1))
        weight = mask.sum().astype(dtype)

    def centre(z: jax.Array) -> tuple[jax.Array, Parts]:
        z = z.reshape(rows, math.prod(z.shape[1:])).astype(dtype)
        moments, _ = statistic_of(side, z, (0,), mask)
        z = z - moments[0][None]
        return z if mask is None else jnp.where(mask, z, 0), moments

    (a, of_x), (b, of_y) = centre(x), centre(y)
    products = jnp.einsum("ni,nj->ij", a, b, out_sharding=axes.whole(a, b))
    matrix = products / (max(rows, 1) if weight is None else jnp.maximum(weight, 1))
    marker = Marker(kind, name, rate, None, axes.names(axis_name), total=rows)
    parts, _ = pool_and_mark(marker, Observation((matrix, *of_x, *of_y), weight))
    shapes = x.shape[1:] + y.shape[1:], *[x.shape[1:]] * 2, *[y.shape[1:]] * 2
    return Covariance(*map(jnp.reshape, parts, shapes))
