"""Reading a state: inference with its estimates, and a table of them."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from compjax._jaxpr.interpreter import Program
from compjax._jaxpr.marker import Marker
from compjax._markers.kinds import Kind
from compjax._tracking.estimates import Estimate, check_fit
from compjax._tracking.state import find_state, in_key_order


def with_estimates[**P, T](fn: Callable[P, T], state: Any) -> Callable[P, T]:
    """Returns ``fn`` with each marker replaced by the estimate of the same name.

    Use it for inference, where a prediction must not depend on the rest of its
    batch. The estimates are constants, and nothing is updated. A table gives 0 for
    a row that was never visited, and NaN for an id out of range.

    Args:
        fn: Any function that returns arrays. Every marker in it needs a name.
        state: A `CompositionalState`, or an optax state that holds one.

    Examples:
        >>> def centre(x):
        ...     return x - compjax.mean(x, name="offset")
        >>> estimator = compjax.gradient_estimator(lambda w, x: w * centre(x)[0])
        >>> x = jnp.array([1.0, 2.0, 3.0, 6.0])
        >>> _, _, state = estimator.value_and_grad(1.0, x, estimator.init(1.0, x))
        >>> print(compjax.with_estimates(centre, state)(jnp.array([10.0])))
        [7.]
    """
    named = {e.marker.key: e for e in find_state(state).estimates if e.name is not None}

    def look_up(marker: Marker[Kind]) -> Any:
        if marker.key not in named:
            cause = "has no name" if marker.name is None else "is not in the state"
            raise ValueError(
                f"The {marker} {cause}. with_estimates matches by name, so give the "
                f"marker the same name= as in the loss. The state has {sorted(named)}."
            )
        estimate = named[marker.key]
        check_fit(marker, estimate.marker)
        return jax.tree.map(jnp.asarray, estimate.tracker)

    @functools.wraps(fn)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        program = Program(lambda: fn(*args, **kwargs))
        given = [look_up(marker) for marker in program.markers]
        return program.run(lambda _, own, seen: (own.read(seen), None), given)[0]

    return wrapped


class _Text(str):
    """Text that a notebook or a prompt shows as it is printed."""

    __repr__ = str.__str__


def summary(state: Any) -> str:
    """Returns a table of each marker's shape, estimate and rate, and of the steps.

    An array is shown by its range. The state must be concrete, not traced, and that
    of a single run.

    Examples:
        >>> estimator = compjax.gradient_estimator(
        ...     lambda w, x: compjax.mean(w * x, name="output") ** 2, rate=0.5
        ... )
        >>> x = jnp.array([1.0, 2.0, 3.0, 6.0])
        >>> _, _, state = estimator.value_and_grad(1.0, x, estimator.init(1.0, x))
        >>> print(compjax.summary(state))
        marker  kind  shape  estimate  rate
        output  mean  ()     3         0.5
        steps: 1 in all, 0 skipped (statistic not finite), 0 with a withheld gradient
    """
    state = find_state(state)
    steps, last_rates = state.steps, state.shared.last_rates
    if isinstance(steps, jax.core.Tracer) or np.ndim(steps):
        raise ValueError(
            "summary needs the concrete state of one run. Call it outside `jit`, and "
            "pick a lane of a vmapped state with jax.tree.map(lambda x: x[i], state)."
        )
    markers = [estimate.marker for estimate in state.estimates]
    keys = [marker.key for marker in in_key_order(markers)]
    rates = dict(zip(keys, np.asarray(last_rates), strict=False))
    lines_used = collections.Counter(marker.source for marker in markers)
    rows, notes = [("marker", "kind", "shape", "estimate", "rate")], []
    for marker, estimate in zip(markers, state.estimates, strict=True):
        label, rate = marker.key, rates[marker.key]
        if marker.name is None and marker.source:
            shared = lines_used[marker.source] > 1
            label = f"{marker.source} {label}" if shared else marker.source
        label = label if label.isprintable() else repr(label)
        if marker.size is not None:
            table = estimate.tracker
            rate = table.current_rate
            if bad := np.sum(table.bad_ids):
                notes.append(f"{label}: {bad} ids out of range were ignored")
        rows.append((label, str(marker.kind), *_cells(estimate), _range(rate)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    lines.append(
        f"steps: {steps} in all, {state.skipped} skipped (statistic not finite), "
        f"{state.withheld} with a withheld gradient"
    )
    return _Text("\n".join(lines + notes))


def _cells(estimate: Estimate) -> tuple[str, str]:
    """The shape and the range of the first part, and of a variance that follows it."""
    first, *rest = estimate.parts
    shown = [first, *rest] if len(rest) == 1 else [first]
    return str(first.shape), ", variance ".join(map(_range, shown))


def _range(x: jax.Array) -> str:
    low, high = (f"{extreme(np.asarray(x)):.4g}" for extreme in (np.min, np.max))
    return low if low == high else f"{low} to {high}"
