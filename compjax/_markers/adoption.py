"""Writes a pretrained model's BatchNorms in the statistics of new data."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from compjax._jaxpr.interpreter import Program
from compjax._jaxpr.marker import Marker
from compjax._jaxpr.primitive import Observation, Parts
from compjax._markers.kinds import Moments, divide, select, spread
from compjax._markers.normalization import Layer, adopting
from compjax._markers.pooling import pool_over, pool_stacked

_MOMENTS = Moments(0.0)


class _Inputs(NamedTuple):
    """What one layer was given, in the shape of its running averages.

    Attributes:
        moments: The mean and the variance.
        values: The number of values behind each entry.
        foreign: Whether a call used other running averages than the layer's own.
    """

    moments: Parts
    values: jax.Array
    foreign: jax.Array


def adopted(
    forward: Callable[[Any, Any], Any],
    arrays: Any,
    batches: Iterable[Any],
    read: Callable[[str], Layer],
    progress: bool,
) -> dict[str, Layer]:
    """The new variables of each layer that ``forward(arrays, batch)`` calls.

    At inference no layer's output depends on its input's moments, so one pass finds
    them all. ``read(path)`` gives the old variables, with None for any that is missing.
    """
    if isinstance(batches, Mapping) or not isinstance(batches, Iterable):
        raise TypeError(
            f"`batches` must be an iterable of batches, not a {type(batches).__name__}."
            " For a single batch, pass [batch]."
        )
    layers: dict[str, tuple[Layer, float]] = {}

    def run(arrays: Any, batch: Any) -> None:
        forward(arrays, batch)

    @jax.jit
    def measure(arrays: Any, batch: Any) -> dict[str, _Inputs]:
        with adopting(True):
            program = Program(run, arrays, batch)
        _, calls = program.run(_observe, [None] * len(program.markers), arrays, batch)
        found: dict[str, _Inputs] = {}
        for marker, call in zip(program.markers, calls, strict=True):
            if marker.prior:
                path = marker.name or ""
                with jax.ensure_compile_time_eval():
                    layers[path] = _complete(read(path), path), marker.kind.epsilon
                found = _merge(found, {path: _fit(call, layers[path][0], path)})
        return found

    if progress:
        from tqdm.auto import tqdm

        batches = tqdm(batches, "adopt", leave=False)
    arrays, found = jax.tree.map(jnp.asarray, arrays), None
    for batch in batches:  # Waiting lets a loader reuse its buffers.
        found = jax.block_until_ready(_merge(found or {}, measure(arrays, batch)))
    if found is None:
        raise ValueError("`batches` is empty. Pass at least one batch.")
    if not found:
        raise ValueError(
            "forward called no BatchNorm of the model, so adopt would change nothing. "
            "It must run the model that it is given, and not another."
        )
    return {path: _restate(*layers[path], x, path) for path, x in found.items()}


def _complete(layer: Layer, path: str) -> Layer:
    if layer.mean is None or layer.variance is None:
        raise _not_its_own(path)
    if layer.scale is None or layer.bias is None:
        missing = "scale" if layer.scale is None else "bias"
        raise ValueError(
            f"The BatchNorm {path!r} has no {missing}, so new statistics would change "
            "its output. Give it a scale of ones and a bias of zeros where it has "
            "none: that is the same function."
        )
    if len({x.shape for x in jax.tree.leaves(layer)}) > 1:
        raise ValueError(
            f"The BatchNorm {path!r} shares its weights among several running "
            "averages, so they cannot suit all. Stack the weights as those are."
        )
    return layer


def _not_its_own(path: str) -> ValueError:
    return ValueError(
        f"The BatchNorm {path!r} ran with other running averages than the variables "
        "have at that path. Pass the variables whole to one model, with a scan's "
        "stacked along their first axis. Adopt an ensemble's members one at a time."
    )


def _observe(marker: Marker, _: Any, seen: Observation[jax.Array]) -> tuple[Parts, Any]:
    """A `Handler` that pools a call's moments over the lanes that share its layer."""
    if seen.prior is None:
        return seen.statistic, None
    mean = seen.statistic[0]
    count = jnp.broadcast_to(spread(seen.weight, mean), mean.shape)
    shared = tuple(i for i in range(marker.lanes) if seen.prior[0].shape[i] == 1)
    pooled = pool_over(_MOMENTS, (seen.statistic, count), shared)
    return seen.statistic, (*pooled, seen.prior[0])


def _fit(call: Any, layer: Layer, path: str) -> _Inputs:
    """Pools the result of `_observe` over the iterations that share its layer."""
    shape = jnp.shape(layer.mean)
    if call[1].size % jnp.size(layer.mean):
        raise _not_its_own(path)
    moments, count, used = jax.tree.map(lambda x: x.reshape(-1, *shape), call)
    own = jnp.isclose(
        used, jnp.asarray(layer.mean, used.dtype)[None], 1e-2, equal_nan=True
    )
    moments, values = pool_stacked(_MOMENTS, (moments, count))
    return _Inputs(moments, values, foreign=jnp.any(~own & (count > 0)))


@jax.jit
def _merge(old: dict[str, _Inputs], new: dict[str, _Inputs]) -> dict[str, _Inputs]:
    def add(a: _Inputs, b: _Inputs) -> _Inputs:
        count = a.values + b.values
        moments = _MOMENTS.blend(a.moments, b.moments, divide(b.values, count))
        return _Inputs(moments, count, a.foreign | b.foreign)

    return old | {
        path: add(old[path], x) if path in old else x for path, x in new.items()
    }


def _restate(layer: Layer, epsilon: float, inputs: _Inputs, path: str) -> Layer:
    """The same function, with the moments of the inputs as its running averages."""
    if inputs.foreign:
        raise _not_its_own(path)
    new = _restated(layer, epsilon, inputs)
    if not all(np.isfinite(np.asarray(x)).all() for x in (*inputs.moments, *new)):
        raise ValueError(
            f"The statistics of the BatchNorm {path!r} are not finite on this data. "
            "Look for NaN or infinite values in the variables and the batches, and "
            "keep the running averages in float32."
        )
    return Layer._make(new)


@jax.jit
def _restated(layer: Layer, epsilon: float, inputs: _Inputs) -> Parts:
    def cast(new: Any, old: Any) -> Parts:
        return tuple(a.astype(b.dtype) for a, b in zip(new, old, strict=True))

    averages = cast(inputs.moments, layer[:2])  # The weights suit them as stored.
    new_mean, new_variance = cast(averages, inputs.moments)
    mean, variance, scale, bias = cast(layer, inputs.moments * 2)
    slope = scale / jnp.sqrt(variance + epsilon)
    weights = slope * jnp.sqrt(new_variance + epsilon), bias + slope * (new_mean - mean)
    known = (inputs.values > 0) & (new_variance + epsilon > 0)
    return select(known, (*averages, *cast(weights, layer[2:])), cast(layer, layer))
