"""Reading a state: inference with its estimates, and a table of them."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from compjax import _axes, _control, _groups, _matching, _tables
from compjax._interpreter import Marker, Program
from compjax._statistics import Parts
from compjax.state import CompositionalState, Estimate, find_state

P = ParamSpec("P")
T = TypeVar("T")


def with_estimates(fn: Callable[P, T], state: Any) -> Callable[P, T]:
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
    named = {e.name: e for e in find_state(state).estimates if e.name is not None}

    def look_up(marker: Marker) -> Parts:
        if marker.tag.name not in named:
            cause = "has no name" if marker.tag.name is None else "is not in the state"
            raise ValueError(
                f"The {marker} {cause}. with_estimates matches by name, so give the "
                f"marker the same name= as in the loss. The state has {sorted(named)}."
            )
        estimate = named[marker.tag.name]
        sort = type(marker.tag.kind), marker.tag.size is not None
        if (type(estimate.form.kind), estimate.form.table) != sort:
            raise ValueError(
                f"The {marker} has the name of a {estimate.form} in the "
                "state. Use the same kind of marker as in the loss."
            )
        _matching.check_shape(marker, estimate)
        return tuple(jnp.asarray(part, marker.dtype) for part in estimate.parts)

    def handler(
        marker: Marker, given: Parts, statistic: Parts, _: Any, rows: Any
    ) -> Any:
        if rows is not None:
            given = tuple(
                _tables.read(part, _axes.replicate(rows.ids), jnp.nan) for part in given
            )
        return tuple(map(_axes.shard_like, given, statistic)), None

    @functools.wraps(fn)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        program = Program(lambda: fn(*args, **kwargs))
        given = [look_up(marker) for marker in program.markers]
        return program.run(handler, given, [None] * len(given))[0]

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
    steps, skipped, withheld = jax.tree.leaves(
        (state.steps, state.skipped, state.withheld)
    )
    if isinstance(steps, jax.core.Tracer) or np.ndim(steps):
        raise ValueError(
            "summary needs the concrete state of one run. Call it outside `jit`, and "
            "pick a lane of a vmapped state with jax.tree.map(lambda x: x[i], state)."
        )
    tables, rates = state.tables_by_marker(), _rates_by_marker(state)
    rows = [("marker", "kind", "shape", "estimate", "rate")]
    rows += [_row(estimate, rates[i]) for i, estimate in enumerate(state.estimates)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    lines.append(
        f"steps: {steps} in all, {skipped} skipped (statistic not finite), "
        f"{withheld} with a withheld gradient"
    )
    for index, table in tables.items():
        if bad := np.sum(jax.tree.leaves(table.bad_ids)):
            lines.append(f"{rows[index + 1][0]}: {bad} ids out of range were ignored")
    return _Text("\n".join(lines))


def _rates_by_marker(state: CompositionalState) -> dict[int, jax.Array]:
    tables = state.tables_by_marker()
    rates = {i: jax.tree.leaves(t.current_rate)[0] for i, t in tables.items()}
    memories = jax.tree.leaves(state.trackers)
    for group, memory in zip(_groups.group(state.estimates), memories, strict=True):
        rate = group.layout.unpack(jnp.asarray(memory)).tuner.rate
        rates.update(group.split(rate, _control.offsets(group.lengths, state.steps)))
    return rates


def _row(estimate: Estimate, rate: jax.Array) -> tuple[str, str, str, str, str]:
    label = estimate.source if estimate.name is None else estimate.name
    return (
        label if label.isprintable() else repr(label),
        str(estimate.form.kind),
        str(estimate.parts[0].shape),
        ", variance ".join(map(_range, estimate.parts)),
        _range(rate),
    )


def _range(x: jax.Array) -> str:
    low, high = f"{np.min(x):.4g}", f"{np.max(x):.4g}"
    return low if low == high else f"{low} to {high}"
