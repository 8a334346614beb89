"""Full Normalization, for `standardize` and for every framework's layer."""

import copyreg
import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from numpy.lib.array_utils import normalize_axis_tuple

from compjax._jaxpr.axes import names
from compjax._jaxpr.marker import Marker
from compjax._jaxpr.primitive import Parts
from compjax._markers.kinds import Kind, Moments, select, spread
from compjax._markers.reduction import as_mask, reduce, widen

exact_statistics = jax.make_user_context(False)
"""Whether markers will hold exact statistics, which then replace running averages."""

adopting = jax.make_user_context(False)
"""Whether `adopt` is running a model, whose layers are then to `show` their inputs."""

conversion = jax.make_user_context(None)
"""The `linen.convert` that is running, as a part of the key of JAX's trace caches.

Without it, a block under `nn.jit` that was traced for the original model would keep its
BatchNorm. Making a context changes every key, so it is made when compjax is imported.
"""


@functools.partial(jax.jit, static_argnames=["axes", "epsilon"])
def normalize(
    x: ArrayLike,
    axes: tuple[int, ...],
    moments: Parts,
    epsilon: float,
    where: ArrayLike | None,
    scale: jax.Array | None = None,
    bias: jax.Array | None = None,
) -> jax.Array:
    """Returns ``(x - mean) / sqrt(variance + epsilon) * scale + bias``.

    The statistics and the weights lack ``axes``. ``x`` is centred on a constant, and
    the mean's derivative joins the bias, so that the two share one reduction.
    """
    mean, variance = moments
    centre = lax.stop_gradient(mean)
    centred = widen(x) - jnp.expand_dims(centre, axes)
    if where is not None:  # A NaN pad would reach the gradient through the variance.
        selected = as_mask(where, centred.shape)
        centred = jnp.where(selected | jnp.isfinite(centred), centred, 0)
    factor = lax.rsqrt(variance + epsilon).astype(centred.dtype)
    factor = factor if scale is None else factor * scale.reshape(mean.shape)
    shift = (centre - mean) * factor
    shift = shift if bias is None else shift + bias.reshape(mean.shape)
    return centred * jnp.expand_dims(factor, axes) + jnp.expand_dims(shift, axes)


class Normalized(NamedTuple):
    """A training step of a layer.

    Attributes:
        output: The normalised input, in at least float32.
        mean: Each feature's mean, which a compjax transformation tracks.
        variance: The same for the variance.
        selected: With a mask, the number of values that it selected.
    """

    output: jax.Array
    mean: jax.Array
    variance: jax.Array
    selected: jax.Array | None

    @property
    def valid(self) -> jax.Array:
        """Which features had values selected, and finite statistics."""
        finite = jnp.isfinite(self.variance)
        if self.selected is None:
            return finite
        return finite & spread(self.selected > 0, finite)

    def running(
        self,
        mean: jax.Array,
        variance: jax.Array,
        momentum: ArrayLike,
        dtype: Any,
        valid: jax.Array | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        """Advances BatchNorm's running averages, by statistics cast to ``dtype``.

        Only the ``valid`` features move: by default, those of the property.
        """
        momentum = 0.0 if exact_statistics.value else momentum
        return _advance(self, (mean, variance), momentum, dtype, valid)


@functools.partial(jax.jit, static_argnames=["dtype"])
def _advance(
    step: Normalized, old: Parts, momentum: ArrayLike, dtype: Any, valid: Any
) -> tuple[jax.Array, jax.Array]:
    valid = step.valid if valid is None else valid

    def average(old: jax.Array, new: jax.Array) -> jax.Array:
        new = new.astype(dtype if jnp.iscomplexobj(new) else jnp.finfo(dtype).dtype)
        return select(valid, momentum * old + (1 - momentum) * new, old)

    return average(old[0], step.mean), average(old[1], step.variance)


class Layer(NamedTuple):
    """A BatchNorm's running averages, as inference uses them, and its weights."""

    mean: jax.Array
    variance: jax.Array
    scale: jax.Array | None
    bias: jax.Array | None


def full_norm(
    x: jax.Array,
    feature_axis: int | Sequence[int],
    layer: Layer,
    *,
    path: str | None,
    epsilon: float,
    mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
    axis_index_groups: Any = None,
) -> Normalized:
    """BatchNorm's training step, with its statistics marked and named by ``path``."""
    if adopting.value:
        raise ValueError(
            f"The BatchNorm {path!r} is in training mode, but adopt keeps the function "
            "that the model computes at inference. Run it in inference mode in forward."
        )
    axes, where = _averaged(x, feature_axis, mask)
    marker = Marker(
        Moments(epsilon),
        path or None,
        axis_names=names(axis_name),
        layer=True,
        smooth=epsilon > 0,
    )
    prior = None if exact_statistics.value else layer[:2]
    (mean, variance), count = reduce(
        marker, x, axes, where, groups=axis_index_groups, prior=prior
    )
    output = normalize(x, axes, (mean, variance), float(epsilon), where, *layer[2:])
    return Normalized(output, mean, variance, count)


def show(
    x: jax.Array,
    feature_axis: int | Sequence[int],
    averages: Parts,
    *,
    path: str | None,
    epsilon: float,
    mask: ArrayLike | None = None,
) -> None:
    """Marks the moments of a layer's input at inference, for `adopt` to read."""
    if jnp.iscomplexobj(x):
        raise TypeError(f"adopt needs real inputs, but {path!r} has complex ones.")
    shards = jax.sharding.get_abstract_mesh().manual_axes
    marker: Marker[Kind] = Marker(
        Moments(epsilon), path or "", axis_names=shards, layer=True
    )
    reduce(marker, x, *_averaged(x, feature_axis, mask), prior=averages)


def _averaged(
    x: jax.Array, feature_axis: int | Sequence[int], mask: ArrayLike | None
) -> tuple[tuple[int, ...], jax.Array | None]:
    """The axes that a layer averages over, and the values that count."""
    features = normalize_axis_tuple(feature_axis, x.ndim)
    axes = tuple(axis for axis in range(x.ndim) if axis not in features)
    return axes, None if mask is None else jnp.asarray(mask, bool)


@functools.cache
def converted_class(cls: type, batch_norm: type, replacement: type) -> type:
    """The class that an instance of ``cls``, a sort of ``batch_norm``, is given.

    A user's subclass keeps its own methods, and its ``super()`` finds ``replacement``.
    """
    if issubclass(cls, replacement):
        return cls
    if cls is batch_norm:
        return replacement
    # Pickle finds a class by its name, which is the original's, unless its metaclass
    # has a rule. So it gets a metaclass of its own.
    metaclass: Any = type(type(cls).__name__, (type(cls),), {})
    copyreg.pickle(
        metaclass, lambda _: (converted_class, (cls, batch_norm, replacement))
    )
    return metaclass(cls.__name__, (cls, replacement), {"__module__": cls.__module__})


def nothing_to_convert(model: Any, layer: str) -> ValueError:
    """The error for a model with no BatchNorm."""
    return ValueError(
        f"convert found no {layer} in this {type(model).__name__}, so it would change "
        "nothing. If the model has a normalisation layer of its own, use "
        "compjax.moments or compjax.standardize in it."
    )
