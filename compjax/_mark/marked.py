"""`mark` and `per_batch`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from compjax._jaxpr.graph import Graph
from compjax._jaxpr.primitive import PER_BATCH, Marking, marking
from compjax._mark.plan import Plan
from compjax._mark.rewrite import Rewrite
from compjax._rows import traces

MANY = 2**14
"""About how many rows stand in for a data set of unknown size."""


def per_batch[**P, T](fn: Callable[P, T]) -> Callable[P, T]:
    """Says that what ``fn`` does with the batch's rows is meant for each batch alone.

    It may then sort, pair or average them. `mark` leaves it as it is, and no error
    calls it unmarked. Markers inside it still work.

    Examples:
        >>> def worst(w, x):
        ...     return compjax.per_batch(jnp.max)(w * x)
        >>> state = compjax.gradient_estimator(worst).init(1.0, jnp.ones(4))
    """
    if not callable(fn):
        raise TypeError(f"per_batch wraps a function: per_batch(fn)(x). Got {fn!r}.")

    @functools.wraps(fn, updated=())
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        with jax.named_scope(PER_BATCH):
            return fn(*args, **kwargs)

    return wrapped


def mark(
    loss_fn: Callable[[Any, Any], Any], in_axes: Any = 0, *, size: int | None = None
) -> Callable[[Any, Any], Any]:
    """Returns ``loss_fn`` with every reduction over the batch's rows as a marker.

    It reads the traced loss, so it also finds those inside other libraries. Outside a
    compjax transformation the result is ``loss_fn``. Inside one, anything else that
    mixes rows on the way to the loss is an error, unless it is within `per_batch`.

    Args:
        loss_fn: ``loss_fn(params, batch)``, which returns a loss or ``(loss, aux)``.
        in_axes: The axis of the rows, as for `jax.vmap`: an int, or a prefix of the
            batch with None for keys, model state and other weights. Scalars need none.
        size: The data set's number of rows, for a loss that depends on it. By default
            a constant beside a sum, as in ``len(x) - 1``, counts as on a large data
            set, and a loss that is a sum keeps the batch's scale.

    Examples:
        >>> def loss(w, x):
        ...     return (jnp.mean(w * x) - 6) ** 2
        >>> estimator = compjax.gradient_estimator(compjax.mark(loss))
        >>> state = estimator.init(1.0, jnp.zeros(1))
        >>> for row in jnp.array([[1.0], [2.0], [3.0], [6.0]]):
        ...     value, grads, state = estimator.value_and_grad(1.0, row, state)
        >>> print(f"{value:.2f}")
        9.00
    """
    if not callable(loss_fn):
        raise TypeError(f"loss_fn must be a function (params, batch), not {loss_fn!r}.")
    if size is not None and not (hasattr(size, "__index__") and size > 0):
        raise ValueError(f"size must be the data set's number of rows, not {size!r}.")
    return Marked(loss_fn, in_axes, size)


class NeedsSize(Exception):
    """The exact passes must count the rows. Its argument is this batch's number."""


@dataclasses.dataclass(frozen=True, eq=False)
class Marked:
    """The result of `mark`."""

    loss_fn: Callable[[Any, Any], Any]
    in_axes: Any
    size: int | None

    def __call__(self, params: Any, batch: Any) -> Any:
        if marking.value is Marking.NESTED:
            return self.loss_fn(params, batch)
        # Its rows have been dealt with, so no later check is to look inside.
        marks = marking.value is not Marking.OFF
        return per_batch(self._marked if marks else self.loss_fn)(params, batch)

    def _marked(self, params: Any, batch: Any) -> Any:
        loss_fn = functools.partial(self.loss_fn, params)
        axes = _row_axes(self.in_axes, batch)
        rows = traces.unit(batch, axes)
        small, output = traces.trace(loss_fn, batch, Marking.NESTED)

        def at(size: int) -> Graph:
            try:
                shapes = traces.resized(batch, axes, lambda _: size)
                return traces.trace(loss_fn, shapes, Marking.NESTED)[0]
            except (TypeError, ValueError, AssertionError, OverflowError) as error:
                raise ValueError(
                    f"mark finds the rows by tracing the loss with {size} of them, and "
                    f"that failed: {error}\nTake the batch size from a shape, not from "
                    "a constant, and as a float before you raise it to a power. Give "
                    "in_axes None for each array that has no rows."
                ) from error

        size = self.size or (marking.value if isinstance(marking.value, int) else None)
        prime = traces.prime_for(small, MANY // rows if size is None else 0)
        plan = Plan(small, at(prime * rows), rows, prime)
        if size is not None:
            plan.resize(at(size), size)
        elif plan.needs_size and marking.value is Marking.EXACT:
            raise NeedsSize(rows)
        else:
            plan.require_a_limit()
        outputs = Rewrite(plan).outputs(jax.tree.leaves(batch))
        return jax.tree.unflatten(jax.tree.structure(output), outputs)


def _row_axes(in_axes: Any, batch: Any) -> traces.Axes:
    """``in_axes`` for each leaf, with no negative ones."""
    axes: list[Any] = []
    try:
        jax.tree.map(
            lambda axis, part: axes.extend([axis] * len(jax.tree.leaves(part))),
            in_axes,
            batch,
            is_leaf=lambda node: node is None,
        )
    except ValueError as error:
        raise ValueError(
            f"in_axes={in_axes} is not a prefix of the batch, whose structure is "
            f"{jax.tree.structure(batch)}. It describes the batch alone, not params."
        ) from error
    sizes: dict[int, str] = {}
    for k, (path, leaf) in enumerate(jax.tree.leaves_with_path(batch)):
        name, shape = f"batch{jax.tree_util.keystr(path)}", jax.typeof(leaf).shape
        if axes[k] is None or not shape:
            axes[k] = None
        elif isinstance(axes[k], int) and -len(shape) <= axes[k] < len(shape):
            axes[k] %= len(shape)
            sizes.setdefault(shape[axes[k]], name)
        else:
            raise ValueError(
                f"in_axes has {axes[k]!r} for {name}, of shape {shape}. Give the axis "
                "of its rows, or None."
            )
    if len(sizes) != 1 or not all(isinstance(n, int) and n for n in sizes):
        found = ", ".join(f"{n} in {name}" for n, name in sizes.items()) or "none"
        raise ValueError(
            f"mark needs one fixed number of rows, 1 or more, but found {found}. Give "
            "in_axes None for keys, model state and other weights, as in (0, 0, None)."
        )
    return axes
