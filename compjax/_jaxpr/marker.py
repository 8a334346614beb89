"""The one record that describes a marker, from the user's call to the state."""

import dataclasses
from collections.abc import Hashable
from typing import Any, Self

type Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Marker[K]:
    """A marker. The call, the interpreter and `roles` each fill in what they know.

    Attributes:
        kind: How the statistic is averaged. Here only its ``linear`` matters.
        name: The user's name for the marker, or a layer's path.
        rate: The marker's own rate, if it has one.
        size: For a table, its number of rows.
        axis_names: The named axes that the statistic is pooled over.
        layer: Whether the name is a path. A layer may be called more than once.
        prior: Whether the layer's running averages come with the statistic.
        smooth: Whether only a normalisation with an epsilon reads it.
        total: The number of values behind each entry. None if an operand counts them.
        lanes: The number of leading axes that `jax.vmap` added.
        differentiated: Whether the loss takes a derivative through the marker.

        index: Its position in the order of tracing.
        key: What its estimate is filed under: the name, or the kind and a number.
        source: The user's file and line. It is only a label.
        loops: The lengths of the scans around it, outermost first.
        parts: The shapes of the statistic's arrays, within one iteration of those.
        counts: The shape of the count of values: leading axes of each part.
        dtype: The statistic's type.

        differentiable: Whether the loss has a derivative with respect to it.
        noisy: Whether that depends on the batch's rows, other than through estimates.
        trained: Whether the statistic depends on the parameters.
        nested: Whether the gradient needs an estimate of it.
        coefficient: Whether it needs none, yet multiplies a parameter.
        divisor: Whether the loss divides by something that depends on it.
        follows: The last marker that its running averages depend on, if any does.
    """

    kind: K
    name: str | None = None
    rate: Any = None
    size: int | None = None
    axis_names: tuple[Hashable, ...] = ()
    layer: bool = False
    prior: bool = False
    smooth: bool = False
    total: int | None = None
    lanes: int = 0
    differentiated: bool = False

    index: int = 0
    key: str = ""
    source: str = dataclasses.field(default="", compare=False)
    loops: Shape = ()
    parts: tuple[Shape, ...] = ()
    counts: Shape = ()
    dtype: Any = None

    differentiable: bool = False
    noisy: bool = False
    trained: bool = False
    nested: bool = False
    coefficient: bool = False
    divisor: bool = False
    follows: int | None = None

    @property
    def shapes(self) -> tuple[Shape, ...]:
        """The shapes of the estimate's arrays."""
        if self.size is None:
            return tuple(self.loops + part for part in self.parts)
        return tuple((*self.loops, self.size, *part[1:]) for part in self.parts)

    @property
    def label(self) -> str:
        """Its kind, and whether it is a table."""
        return f"{self.kind}{' table' * bool(self.size)}"

    def replace(self, **changes: Any) -> Self:
        """A copy with other fields."""
        return dataclasses.replace(self, **changes)

    def anonymous(self) -> Self:
        """A copy that equals that of every other layer of this shape."""
        return self.replace(name=None, rate=None, index=0, key="", source="")

    def __str__(self) -> str:
        name = "" if self.name is None else f" {self.name!r}"
        return f"{self.kind} marker{name} at {self.source or self.key}"
