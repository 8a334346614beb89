"""What a step asks of whatever tracks a marker: an `Average` or a `Table`."""

from typing import Any, NamedTuple, Protocol, Self

import jax

from compjax._jaxpr.marker import Marker
from compjax._jaxpr.primitive import Observation, Parts
from compjax._markers.kinds import Kind


class Rates(NamedTuple):
    """One marker's rates for one step.

    Attributes:
        tuned: The loss's self-tuning rate.
        fixed: The user's rate, or None for ``"auto"``.
        adjoint: The user's rate for the adjoints, or None.
        averaging: False at a fixed rate of 1, which is the plain gradient.
    """

    tuned: jax.Array
    fixed: jax.Array | None
    adjoint: jax.Array | None
    averaging: Any


class Report(NamedTuple):
    """What a tracker made of a batch. For a marker that did not run, all is zero.

    Attributes:
        change: What `Tracker.update` needs.
        accepted: Whether the marker ran, and its new estimate is finite.
        failed: Whether it ran, and that is not finite.
        innovations: Its vote on the rate.
        memory: A term for the loss, through which the old adjoint flows.
        too_few: Whether the estimate rests on too few values to train with, if the
            gradient needs it.
        zeros: Which entries of the estimate have seen values, and are exactly 0, if it
            depends on the parameters.
        lead: The estimate less what the loss was given, if they differ.
        resumed: Whether the estimate has just started from a layer's running averages.
    """

    change: Any
    accepted: jax.Array
    failed: jax.Array
    innovations: Any = None
    memory: jax.Array | None = None
    too_few: jax.Array | None = None
    zeros: Parts | None = None
    lead: Parts | None = None
    resumed: jax.Array | None = None


class Tracker(Protocol):
    """The state of one marker. Each iteration of a scan around it sees its own."""

    @property
    def value(self) -> Parts:
        """The estimate."""

    @classmethod
    def init(cls, marker: Marker[Kind]) -> Self:
        """The state before any data."""

    def observe(
        self,
        marker: Marker[Kind],
        rates: Rates,
        seen: Observation[jax.Array],
        probe: Parts,
    ) -> tuple[Parts, Parts | None, Report]:
        """Returns what the loss is to use, any stand-in for a divisor, and a report.

        The gradient of ``probe``, which is all zeros, is then the cotangent.
        """

    def update(
        self, marker: Marker[Kind], report: Report, cotangent: Parts, waiting: Any
    ) -> Self:
        """The state after the step."""

    def read(self, seen: Observation[jax.Array]) -> Parts:
        """The estimate as it stands, for a batch."""
