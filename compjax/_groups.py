"""Stacks the markers of one form and size, so that their bookkeeping runs once.

A network with fifty normalised layers has a handful of groups. That keeps both the
compiled step and the state's number of leaves small.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from compjax._interpreter import Marker
from compjax.state import Estimate, Form


@dataclasses.dataclass(frozen=True)
class Group:
    """Markers that share a tracker.

    Attributes:
        form: Their form.
        lanes: For each member's index, the shape of the rows that it takes up.
    """

    form: Form
    lanes: dict[int, tuple[int, ...]]

    def stack(self, trees: Sequence[Any] | dict[int, Any]) -> Any:
        """Joins the members' pytrees into arrays of shape ``(rows, entries)``."""

        def join(*arrays: jax.Array) -> jax.Array:
            rows = map(math.prod, self.lanes.values())
            pairs = zip(arrays, rows, strict=True)
            return jnp.concatenate([x.reshape(n, -1) for x, n in pairs])

        return jax.tree.map(join, *(trees[index] for index in self.lanes))

    def split(self, tree: Any) -> dict[int, Any]:
        """Gives each member its rows of ``tree``, shaped ``(*lanes, entries)``."""
        leaves, structure = jax.tree.flatten(tree)
        members, stop = {}, 0
        for index, lanes in self.lanes.items():
            start, stop = stop, stop + math.prod(lanes)
            rows = [
                jax.lax.slice_in_dim(x, start, stop).reshape(*lanes, -1) for x in leaves
            ]
            members[index] = jax.tree.unflatten(structure, rows)
        return members


def group(estimates: Sequence[Estimate]) -> list[Group]:
    """Groups all estimates but tables, in the order of their first members."""
    groups: dict[Any, Group] = {}
    for index, estimate in enumerate(estimates):
        form, array = estimate.form, estimate.parts[0]
        if form.table:
            continue
        entries = math.prod(array.shape[form.lanes :])
        key = index if form.own_rate else (form.kind, form.masked, entries, array.dtype)
        members = groups.setdefault(key, Group(form, {}))
        members.lanes[index] = array.shape[: form.lanes]
    return list(groups.values())


def _form(marker: Marker) -> Form:
    tag = marker.tag
    lanes = len(marker.loops) + tag.lanes
    return Form(
        tag.kind,
        tag.masked,
        lanes,
        own_rate=tag.rate is not None,
        table=tag.size is not None,
    )


def blank_estimate(marker: Marker) -> Estimate:
    """The estimate of a marker that has seen nothing."""
    if 0 in marker.shape:
        raise ValueError(
            f"The {marker} has the empty shape {marker.shape}, so there is nothing to "
            "track. Remove the marker, or give it an input that has entries."
        )
    parts = tuple(jnp.zeros(marker.shape, marker.dtype) for _ in range(marker.parts))
    estimate = Estimate(None, marker.tag.name, marker.source, _form(marker))
    return estimate.with_parts(parts)


def check_match(markers: Sequence[Marker], estimates: Sequence[Estimate]) -> None:
    """Raises unless the estimates are those of the markers."""
    remedy = (
        "It belongs to another loss, or the loss has changed since `init`. Call `init` "
        "with this loss and an example batch of the same structure."
    )
    if len(markers) != len(estimates):
        raise ValueError(
            f"The state holds {len(estimates)} estimates, but the loss has "
            f"{len(markers)} markers. {remedy}"
        )
    for marker, estimate in zip(markers, estimates, strict=True):
        if (marker.tag.name, _form(marker)) != (estimate.name, estimate.form):
            raise ValueError(
                f"The state does not fit the {marker} ({_form(marker)}): in its place "
                f"is {estimate.name or 'an unnamed estimate'} from {estimate.source} "
                f"({estimate.form}). {remedy}"
            )
        check_shape(marker, estimate)


def check_shape(marker: Marker, estimate: Estimate) -> None:
    """Raises unless a marker's statistic has the shape of its estimate."""
    shape = estimate.parts[0].shape
    if marker.shape != shape:
        raise ValueError(
            f"The {marker} has shape {marker.shape}, but its estimate has shape "
            f"{shape}. Most likely the marker keeps the batch axis: include that axis "
            "in `axis=`, use jnp.mean for a mean within each example, or pass index= "
            "for a table. Otherwise the state belongs to another loss."
        )
