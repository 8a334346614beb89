"""The state of a compjax transformation, and how to find it in an optax state."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from compjax._statistics import Mean, Parts
from compjax._tables import Table

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Form:
    """What a marker and its estimate must agree on, besides the name.

    Attributes:
        kind: The kind of statistic.
        lanes: The lengths of the leading axes that come from `scan` and `vmap`.
        shape: The statistic's shape after those.
        masked: Whether each entry has its own count.
        own_rate: Whether the marker was given a rate.
        table: Whether `shape` starts with a row for each example.
    """

    kind: Mean
    lanes: tuple[int, ...]
    shape: tuple[int, ...]
    masked: bool
    own_rate: bool
    table: bool

    def __str__(self) -> str:
        extras = ["a mask"] * self.masked + ["its own rate"] * self.own_rate
        extras += ["a table"] * self.table
        extras += [f"{len(self.lanes)} mapped or scanned axes"] * bool(self.lanes)
        extras += [f"{k}={v}" for k, v in dataclasses.asdict(self.kind).items()]
        return f"{self.kind} with {', '.join(extras)}" if extras else str(self.kind)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Estimate:
    """The running estimate of one marker's full-data statistic.

    Attributes:
        arrays: What `value` is read from: a table's parts, or else one array with all
            parts flattened and side by side. Internal.
        name: The marker's name, or None. Static.
        source: The file and line of the marker. Static.
        form: What sort of marker it is. Static.
    """

    arrays: Any
    name: str | None = dataclasses.field(metadata={"static": True})
    source: str = dataclasses.field(metadata={"static": True})
    form: Form = dataclasses.field(metadata={"static": True})

    @property
    def value(self) -> Any:
        """An array, or ``(mean, variance)`` for `moments` and `standardize`.

        It has a leading axis for each `scan` or `vmap` around the marker.
        """
        parts = self.parts
        return parts if parts[1:] else parts[0]

    @property
    def parts(self) -> Parts:
        """The arrays of `value`."""
        arrays = jax.tree.leaves(self.arrays)
        if self.form.table:
            return tuple(arrays)
        shape = arrays[0].shape[:-1] + self.form.shape
        parts = jnp.split(arrays[0], self.form.kind.parts, -1)
        return tuple(part.reshape(shape) for part in parts)

    @property
    def dtype(self) -> jnp.dtype:
        """The type of `value`."""
        return jax.tree.leaves(self.arrays)[0].dtype

    def with_arrays(self, arrays: Any) -> "Estimate":
        """A copy with other `arrays`."""
        return dataclasses.replace(self, arrays=arrays)

    def with_parts(self, parts: Parts) -> "Estimate":
        """A copy whose `value` holds other arrays."""
        if self.form.table:
            return self.with_arrays(parts)
        flat = [part.reshape(*self.form.lanes, -1) for part in parts]
        return self.with_arrays(jnp.concatenate(flat, -1))


class CompositionalState(NamedTuple):
    """The state of `compositional_grad` and of `gradient_estimator`.

    Attributes:
        estimates: One `Estimate` for each marker, in the order of tracing.
        trackers: Adjoints, counts and rates, stacked over markers of one layout.
        tables: The same for each marker with ``index=``, and its count of bad ids.
        anchor: A sketch of earlier parameters, for tuning the rates.
        steps: The number of steps so far.
        skipped: The number of steps in which some statistic was not finite.
        withheld: The number of gradients replaced by zeros, as ruined by estimates
            that had yet to settle.
        started: Whether a gradient has been passed on.
        loss: The last loss. Only the transformation fills it in.
        aux: The last auxiliary output. Only the transformation fills it in.
    """

    estimates: tuple[Estimate, ...]
    trackers: tuple[jax.Array, ...]
    tables: tuple[Table, ...]
    anchor: jax.Array
    steps: jax.Array
    skipped: jax.Array
    withheld: jax.Array
    started: jax.Array
    loss: Any = None
    aux: Any = None

    def tables_by_marker(self) -> dict[int, Table]:
        """The `tables`, by the position of their estimates."""
        positions = [i for i, e in enumerate(self.estimates) if e.form.table]
        return dict(zip(positions, self.tables, strict=True))


def _is_state(node: Any) -> bool:
    return isinstance(node, CompositionalState)


def find_state(opt_state: Any) -> CompositionalState:
    """Returns the `CompositionalState` inside an optax state, or any other pytree.

    Raises:
        ValueError: If there is not exactly one.
    """
    found = list(filter(_is_state, jax.tree.leaves(opt_state, is_leaf=_is_state)))
    if not found:
        raise ValueError(
            f"There is no CompositionalState in this {type(opt_state).__name__}. Pass "
            "the result of `init`, from a compjax transformation or estimator. When "
            "restoring a checkpoint, give that result as the target."
        )
    if len(found) > 1:
        raise ValueError(
            f"There are {len(found)} CompositionalStates in this state. Pass the part "
            "of it that holds the one you mean."
        )
    return found[0]


def replace_state(opt_state: T, state: CompositionalState) -> T:
    """Returns ``opt_state`` with ``state`` in place of its `CompositionalState`."""
    return jax.tree.map(
        lambda node: state if _is_state(node) else node, opt_state, is_leaf=_is_state
    )


def register_with_flax() -> None:
    """Lets `flax.serialization` save estimates, if the program has imported it."""
    if serialization := sys.modules.get("flax.serialization"):
        _register(serialization.register_serialization_state)


@functools.cache
def _register(register: Callable[..., None]) -> None:
    def save(estimate: Estimate) -> dict[str, Any]:
        return {str(i): x for i, x in enumerate(jax.tree.leaves(estimate))}

    def restore(estimate: Estimate, saved: dict[str, Any]) -> Estimate:
        leaves = [saved[key] for key in save(estimate)]
        return jax.tree.unflatten(jax.tree.structure(estimate), leaves)

    register(Estimate, save, restore)
