"""Makes an estimate for each marker, and checks that a state fits a loss."""

from collections.abc import Sequence

import jax.numpy as jnp

from compjax._interpreter import Marker
from compjax.state import Estimate, Form


def _form(marker: Marker) -> Form:
    tag, shape = marker.tag, marker.shape
    lanes = len(marker.loops) + tag.lanes
    return Form(
        tag.kind,
        shape[:lanes],
        shape[lanes:],
        tag.masked,
        own_rate=tag.rate is not None,
        table=tag.size is not None,
    )


def describe(marker: Marker) -> Estimate:
    """A marker's estimate, as yet with no value."""
    if 0 in marker.shape:
        raise ValueError(
            f"The {marker} has the empty shape {marker.shape}, so there is nothing to "
            "track. Remove the marker, or give it an input that has entries."
        )
    return Estimate(None, marker.tag.name, marker.source, _form(marker))


def blank_estimate(marker: Marker) -> Estimate:
    """The estimate of a marker that has seen nothing."""
    parts = tuple(jnp.zeros(marker.shape, marker.dtype) for _ in range(marker.parts))
    return describe(marker).with_parts(parts)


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
        if (marker.tag.name, str(_form(marker))) != (estimate.name, str(estimate.form)):
            raise ValueError(
                f"The state does not fit the {marker} ({_form(marker)}): in its place "
                f"is {estimate.name or 'an unnamed estimate'} from {estimate.source} "
                f"({estimate.form}). {remedy}"
            )
        check_shape(marker, estimate)


def check_shape(marker: Marker, estimate: Estimate) -> None:
    """Raises unless a marker's statistic has the shape of its estimate."""
    shape = estimate.form.lanes + estimate.form.shape
    if marker.shape != shape:
        raise ValueError(
            f"The {marker} has shape {marker.shape}, but its estimate has shape "
            f"{shape}. Most likely the marker keeps the batch axis: include that axis "
            "in `axis=`, use jnp.mean for a mean within each example, or pass index= "
            "for a table. Otherwise the state belongs to another loss."
        )
