"""Full Normalization for Equinox."""

from collections.abc import Hashable, Sequence
from typing import Any, Literal, cast

import equinox as eqx
import jax
import jax.numpy as jnp

from compjax._markers.normalization import (
    converted_class,
    exact_statistics,
    full_norm,
    nothing_to_convert,
)

__all__ = ["FullNorm", "convert"]


class FullNorm(eqx.nn.BatchNorm):
    """`equinox.nn.BatchNorm` with its batch statistics marked.

    It has the same arguments, leaves and state, so checkpoints load both ways.
    Outside a compjax transformation it is BatchNorm with ``mode="batch"``, which is
    the default here. Inside one it normalises with the tracked full-data moments, and
    those feed its running averages.

    ``mode="ema"`` trains in the same way. It only keeps that mode's state and
    inference, for checkpoints of models that use it.
    """

    def __init__(
        self,
        input_size: int,
        axis_name: Hashable | Sequence[Hashable],
        eps: float = 1e-5,
        channelwise_affine: bool = True,
        momentum: float = 0.99,
        inference: bool = False,
        dtype: Any = None,
        mode: Literal["ema", "batch"] = "batch",
    ) -> None:
        super().__init__(
            input_size,
            axis_name,
            eps,
            channelwise_affine,
            momentum,
            inference,
            dtype,
            mode,
        )

    def __call__(
        self,
        x: jax.Array,
        state: eqx.nn.State,
        *,
        key: jax.Array | None = None,
        inference: bool | None = None,
    ) -> tuple[jax.Array, eqx.nn.State]:
        """Normalises one example's channels. See `equinox.nn.BatchNorm`."""
        if self.inference if inference is None else inference:
            return super().__call__(x, state, inference=True)

        index: Any = self.batch_state_index or self.ema_state_index
        # `make_with_state` marks an index with the model's class and its own path.
        steps = index.marker.split(".") if isinstance(index.marker, str) else []
        step = full_norm(
            x,
            0,
            self.weight,
            self.bias,
            path=".".join(steps[1:-1]),
            epsilon=self.eps,
            axis_name=cast(Hashable, self.axis_name),
        )
        dtype = jnp.result_type(x, *jax.tree.leaves((self.weight, self.bias)), 1.0)

        clock: Any = self.batch_counter or self.ema_first_time_index
        old, time, valid = state.get(index), state.get(clock), step.valid.all()
        momentum: Any
        if self.mode == "batch":
            momentum, time = self.momentum, jnp.where(valid, time + 1, time)
            if exact_statistics.value:  # Inference divides this factor out again.
                bias = (1 - momentum ** time.astype(float)).astype(step.mean.dtype)
                step = step._replace(
                    mean=bias * step.mean, variance=bias * step.variance
                )
        else:
            momentum, time = jnp.where(time, 0.0, self.momentum), time & ~valid
        # The channels share a clock, so they advance together or not at all.
        new = step.running(old[0], old[1], momentum, old[0].dtype, valid)
        return step.output.astype(dtype), state.set(index, new).set(clock, time)


def convert[T](model: T) -> T:
    """Returns ``model`` with every BatchNorm replaced by a `FullNorm`.

    It works with the `eqx.nn.State` of the original.

    Raises:
        ValueError: If the model has no BatchNorm.
    """

    def is_layer(node: Any) -> bool:
        return isinstance(node, eqx.nn.BatchNorm)

    def replace(layer: Any) -> Any:
        if not is_layer(layer):
            return layer
        cls: Any = type(layer)
        new: Any = object.__new__(converted_class(cls, eqx.nn.BatchNorm, FullNorm))
        vars(new).update(vars(layer))
        return new

    if not any(map(is_layer, jax.tree.leaves(model, is_leaf=is_layer))):
        raise nothing_to_convert(model, "equinox.nn.BatchNorm")
    return jax.tree.map(replace, model, is_leaf=is_layer)
