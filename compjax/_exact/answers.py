"""Exact answers for data that is too large for one call."""

from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax

from compjax._exact.kernel import Kernel, Total
from compjax._exact.passes import Passes
from compjax._markers.kinds import all_finite, select
from compjax._tracking import rate
from compjax._tracking.estimates import check_match
from compjax._tracking.estimator import LossFn
from compjax._tracking.packing import pack
from compjax._tracking.state import CompositionalState, find_state, replace_state


def evaluate(
    loss_fn: LossFn,
    params: Any,
    batches: Iterable[Any],
    *,
    has_aux: bool = False,
    check: bool = True,
    progress: bool = False,
) -> Any:
    """Returns ``loss_fn(params, all_data)``, holding a few batches at a time.

    For markers nested L deep it makes L + 1 passes, or L if the outermost mean is
    marked. Like `jax.jit`, it traces ``loss_fn`` once for each batch shape and reuses
    that in later calls, so the function must be pure.

    Args:
        loss_fn: ``loss_fn(params, batch)``, with every mean over examples marked. The
            outermost one may be unmarked if all batches have the same shape.
        params: The parameters.
        batches: An iterable that gives the same data each time. It may be ragged.
        has_aux: Whether ``loss_fn`` returns ``(loss, aux)``. The ``aux`` returned is
            that of one batch, at the exact statistics. A `FullNorm` sets its running
            averages to those statistics.
        check: Whether to refuse a loss that mixes rows other than through markers, or
            that depends on their number.
        progress: Whether to show a bar for each pass. It needs `tqdm`.

    Examples:
        >>> def variance(w, x):
        ...     return compjax.moments(w * x)[1]
        >>> batches = [jnp.array([1.0, 2.0, 3.0]), jnp.array([6.0])]
        >>> print(f"{compjax.evaluate(variance, 1.0, batches):.2f}")
        3.50
    """
    return _passes(loss_fn, params, batches, has_aux, check, progress).value()


def exact_value_and_grad(
    loss_fn: LossFn,
    params: Any,
    batches: Iterable[Any],
    *,
    has_aux: bool = False,
    check: bool = True,
    progress: bool = False,
) -> tuple[Any, Any]:
    """Returns ``jax.value_and_grad(loss_fn)(params, all_data)``, in bounded memory.

    For markers nested L deep it makes 2L + 1 passes, or 2L if the outermost mean is
    marked. The arguments are those of `evaluate`.
    """
    return _passes(loss_fn, params, batches, has_aux, check, progress).value_and_grad()


def calibrate[T](
    loss_fn: LossFn,
    params: Any,
    state: T,
    batches: Iterable[Any],
    *,
    has_aux: bool = False,
    progress: bool = False,
) -> T:
    """Returns ``state`` with the exact statistics at ``params`` as its estimates.

    Use it when the parameters are not those that the estimates followed, as with
    averaged weights. It makes one pass for each level of nesting. An entry for which
    the data has no values keeps its estimate. The other arguments are those of
    `evaluate`.

    Args:
        state: A `CompositionalState`, or an optax state that holds one.
    """
    old = find_state(state)
    passes = Passes(loss_fn, params, batches, has_aux or old.aux is not None, progress)
    markers = passes.first.program.markers
    check_match(markers, (estimate.marker for estimate in old.estimates))

    totals = passes.statistics()
    new, finite = passes.first.call(_calibrated, old, totals, float(passes.size))
    for marker, valid in zip(markers, np.asarray(finite), strict=True):
        if not valid:
            raise ValueError(
                f"The {marker} is not finite on this data. Look for NaN or infinite "
                "values in the parameters and the batches, or mask them with `where=`."
            )
    return replace_state(state, old._replace(estimates=new[0], packed=new[1]))


def _calibrated(
    kernel: Kernel, old: CompositionalState, totals: list[Total], steps: float
) -> Any:
    """A state's new ``estimates`` and ``packed``, and which statistics are finite."""
    trackers = {}
    for marker, total in zip(kernel.program.markers, totals, strict=True):
        kept = old.estimates[marker.key].tracker
        counts = kept.counts._replace(
            age=jnp.maximum(kept.counts.age, steps),
            mass=jnp.where(kept.counts.age > 0, kept.counts.mass, total.weight / steps),
        )
        known = kept.value, kept.counts
        exact = optax.tree.cast_like((total.value, counts), known)
        value, counts = select(total.weight > 0, exact, known)
        trackers[marker.key] = kept._replace(value=value, counts=counts)
    # The estimates rest on a pass now, which an untuned rate would forget.
    shared = old.shared
    tuner = rate.at_slowest(shared.tuner, ~old.started, steps)
    new = old.estimates.with_trackers(trackers), pack(shared._replace(tuner=tuner))
    return new, jnp.array([all_finite(total.value) for total in totals])


def _passes(
    loss_fn: LossFn,
    params: Any,
    batches: Iterable[Any],
    has_aux: bool,
    check: bool,
    progress: bool,
) -> Passes:
    passes = Passes(loss_fn, params, batches, has_aux, progress)
    if check:
        passes.examine().require()
    return passes
