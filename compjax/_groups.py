"""Stacks the markers of one layout, so that their bookkeeping runs once.

A network with fifty normalised layers has a handful of groups. That keeps both the
compiled step and the state's number of leaves small.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from compjax import _control
from compjax._memory import Layout, Observation
from compjax._statistics import Parts
from compjax.state import Estimate


@dataclasses.dataclass(frozen=True)
class Group:
    """Markers that share a tracker.

    Attributes:
        layout: That of the tracker.
        lanes: For each member's index, the shape of the rows that it takes up.
    """

    layout: Layout
    lanes: dict[int, tuple[int, ...]]

    @property
    def lengths(self) -> list[int]:
        """The number of rows of each member."""
        return list(map(math.prod, self.lanes.values()))

    def column(self, numbers: Sequence[int]) -> np.ndarray:
        """The members' numbers, from those of all markers, of shape ``(rows, 1)``."""
        return np.repeat([numbers[i] for i in self.lanes], self.lengths)[:, None]

    def stack(self, trees: Sequence[Any] | dict[int, Any]) -> Any:
        """Joins the members' pytrees into arrays of shape ``(rows, entries)``."""

        def join(*arrays: jax.Array) -> jax.Array:
            pairs = zip(arrays, self.lengths, strict=True)
            return jnp.concatenate([x.reshape(n, -1) for x, n in pairs])

        return jax.tree.map(join, *(trees[index] for index in self.lanes))

    def split(self, tree: Any, starts: Sequence[Any]) -> dict[int, Any]:
        """Gives each member its rows of ``tree``, shaped ``(*lanes, entries)``."""
        members = zip(self.lanes.items(), starts, strict=True)
        return {i: _rows(tree, start, lanes) for (i, lanes), start in members}


@functools.partial(jax.jit, static_argnames=["lanes"])
def _rows(tree: Any, start: jax.Array, lanes: tuple[int, ...]) -> Any:
    length = math.prod(lanes)
    return jax.tree.map(
        lambda x: _control.piece(x, start, length).reshape(*lanes, -1), tree
    )


def group(estimates: Sequence[Estimate]) -> list[Group]:
    """Groups all estimates but tables, in the order of their first members."""
    groups: dict[Any, Group] = {}
    for index, estimate in enumerate(estimates):
        if (form := estimate.form).table:
            continue
        layout = Layout(form.kind, math.prod(form.shape), form.masked)
        key = index if form.own_rate else (layout, estimate.dtype)
        groups.setdefault(key, Group(layout, {})).lanes[index] = form.lanes
    return list(groups.values())


class Stepped(NamedTuple):
    """A group of markers after a step.

    Attributes:
        group: The markers.
        memory: Their new state.
        before: Their estimates before the step.
        after: Their new estimates.
        seen: The batch's statistics.
        cotangent: The loss's derivative at the new estimates.
    """

    group: Group
    memory: jax.Array
    before: Parts
    after: Parts
    seen: Observation
    cotangent: Parts
