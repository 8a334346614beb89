"""Full Normalization for Equinox."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Literal, cast

import equinox as eqx
import jax
import jax.numpy as jnp

from compjax._markers.adoption import adopted
from compjax._markers.kinds import spread
from compjax._markers.normalization import (
    Layer,
    adopting,
    converted_class,
    exact_statistics,
    full_norm,
    nothing_to_convert,
    show,
)

__all__ = ["FullNorm", "adopt", "convert"]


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
        layer, path = _layer(self, state), _path(self)
        if self.inference if inference is None else inference:
            if adopting.value:
                show(x, 0, layer[:2], path=path, epsilon=self.eps)
            return super().__call__(x, state, inference=True)

        index, clock = _indices(self)
        if self.mode == "ema":  # Before the first call, its averages hold anything.
            first = state.get(clock)
            layer = layer._replace(
                mean=jnp.where(first, 0, layer.mean),
                variance=jnp.where(first, 1, layer.variance),
            )
        step = full_norm(
            x,
            0,
            layer,
            path=path,
            epsilon=self.eps,
            axis_name=cast(Hashable, self.axis_name),
        )
        dtype = jnp.result_type(x, *jax.tree.leaves((self.weight, self.bias)), 1.0)

        old, time, valid = state.get(index), state.get(clock), step.valid.all()
        momentum: Any
        if self.mode == "batch":
            momentum, time = self.momentum, jnp.where(valid, time + 1, time)
            if exact_statistics.value:  # Inference divides this factor out again.
                bias = _bias(self, time, step.mean)
                step = step._replace(
                    mean=bias * step.mean, variance=bias * step.variance
                )
        else:
            momentum, time = jnp.where(time, 0.0, self.momentum), time & ~valid
        # The channels share a clock, so they advance together or not at all.
        new = step.running(old[0], old[1], momentum, old[0].dtype, valid)
        return step.output.astype(dtype), state.set(index, new).set(clock, time)


def _is_layer(node: Any) -> bool:
    return isinstance(node, eqx.nn.BatchNorm)


def _indices(layer: eqx.nn.BatchNorm) -> tuple[Any, Any]:
    """Those of the running averages, and of their clock."""
    if layer.mode == "ema":
        return layer.ema_state_index, layer.ema_first_time_index
    return layer.batch_state_index, layer.batch_counter


def _path(layer: eqx.nn.BatchNorm) -> str:
    """`make_with_state` marks an index with the model's class and its own path."""
    marker = _indices(layer)[0].marker
    return ".".join(marker.split(".")[1:-1]) if isinstance(marker, str) else ""


def _bias(layer: eqx.nn.BatchNorm, time: jax.Array, like: jax.Array) -> Any:
    """What inference divides the running averages by."""
    if layer.mode == "ema":
        return 1
    bias = jnp.where(time == 0, 1, 1 - layer.momentum ** time.astype(float))
    return spread(bias.astype(like.dtype), like)


def _layer(layer: eqx.nn.BatchNorm, state: eqx.nn.State) -> Layer:
    (mean, variance), time = map(state.get, _indices(layer))
    bias = _bias(layer, time, mean)
    return Layer(mean / bias, variance / bias, layer.weight, layer.bias)


def convert[T](model: T) -> T:
    """Returns ``model`` with every BatchNorm replaced by a `FullNorm`.

    It works with the `eqx.nn.State` of the original.

    Raises:
        ValueError: If the model has no BatchNorm.
    """

    def replace(layer: Any) -> Any:
        if not _is_layer(layer):
            return layer
        cls: Any = type(layer)
        new: Any = object.__new__(converted_class(cls, eqx.nn.BatchNorm, FullNorm))
        vars(new).update(vars(layer))
        return new

    if not any(map(_is_layer, jax.tree.leaves(model, is_leaf=_is_layer))):
        raise nothing_to_convert(model, "equinox.nn.BatchNorm")
    return jax.tree.map(replace, model, is_leaf=_is_layer)


def adopt[T](
    forward: Callable[[tuple[T, eqx.nn.State], Any], Any],
    variables: tuple[T, eqx.nn.State],
    batches: Iterable[Any],
    *,
    progress: bool = False,
) -> tuple[T, eqx.nn.State]:
    """Returns a pretrained ``(model, state)``, written in new data's statistics.

    ``forward((model, state), batch)`` runs it in inference mode. The rest is as for
    `compjax.linen.adopt`.
    """
    model, state = variables
    arrays, static = eqx.partition((convert(model), state), eqx.is_array)
    nodes, structure = jax.tree.flatten(model, is_leaf=_is_layer)
    places: dict[str, list[int]] = {}
    for place, node in enumerate(nodes):
        if _is_layer(node):
            places.setdefault(_path(node), []).append(place)

    def pure(arrays: Any, batch: Any) -> Any:
        return forward(eqx.combine(arrays, static), batch)

    def read(path: str) -> Layer:
        if len(found := places.get(path, [])) > 1:
            raise ValueError(
                f"{len(found)} BatchNorms have the path {path!r}. Make the whole model "
                "with one eqx.nn.make_with_state, and each layer in it only once."
            )
        return _layer(nodes[found[0]], state) if found else Layer._make([None] * 4)

    state = jax.tree.map(lambda x: x, state)  # `set` spends the state that it is given.
    for path, new in adopted(pure, arrays, batches, read, progress).items():
        (place,) = places[path]
        index, clock = _indices(layer := nodes[place])
        time = state.get(clock)
        time = jnp.zeros_like(time) if layer.mode == "ema" else _settled(layer, time)
        bias = _bias(layer, time, new.mean)
        state = state.set(index, (new.mean * bias, new.variance * bias)).set(
            clock, time
        )
        nodes[place] = eqx.tree_at(lambda x: (x.weight, x.bias), layer, new[2:])
    return jax.tree.unflatten(structure, nodes), state


def _settled(layer: eqx.nn.BatchNorm, time: jax.Array) -> jax.Array:
    """A clock that has started. At 0, inference would misread the next averages."""
    return jnp.maximum(time, round(1 / max(1 - layer.momentum, 1e-6)))
