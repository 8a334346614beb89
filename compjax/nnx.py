"""Full Normalization and the compositional gradient for Flax NNX."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.dtypes import canonicalize_dtype

from compjax._jaxpr import axes
from compjax._mark.marked import Marked
from compjax._markers.adoption import adopted
from compjax._markers.normalization import (
    Layer,
    adopting,
    converted_class,
    full_norm,
    nothing_to_convert,
    show,
)
from compjax._tracking.estimator import (
    GradientEstimator,
    gradient_estimator,
    trace_loss,
)

__all__ = ["CompositionalGrad", "FullNorm", "adopt", "convert"]


class FullNorm(nnx.BatchNorm):
    """`flax.nnx.BatchNorm` with its batch statistics marked.

    It has the same arguments and variables, so checkpoints load both ways. Outside a
    compjax transformation it is BatchNorm. Inside one it normalises with the tracked
    full-data moments, and those feed its running averages. The variance is always
    centred, whatever `use_fast_variance`.
    """

    _path: str | None = None  # A layer does not know it, so `_name_layers` tells it.

    def __call__(
        self,
        x: jax.Array,
        use_running_average: bool | None = None,
        *,
        mask: jax.Array | None = None,
    ) -> jax.Array:
        """Normalises ``x``. See `flax.nnx.BatchNorm`."""
        if use_running_average is None:
            use_running_average = self.use_running_average
        options: Any = {"path": self._path, "epsilon": self.epsilon, "mask": mask}
        if use_running_average or use_running_average is None:  # None raises there.
            if adopting.value:
                show(x, self.axis, _layer(self)[:2], **options)
            return super().__call__(x, use_running_average, mask=mask)

        mean, variance, scale, bias = _layer(self)
        x, _, _, scale, bias = self.promote_dtype(
            (x, mean, variance, scale, bias), dtype=self.dtype
        )
        step = full_norm(
            x,
            self.axis,
            Layer(mean, variance, scale, bias),
            axis_name=self.axis_name,
            axis_index_groups=self.axis_index_groups,
            **options,
        )
        dtype = jnp.promote_types(x.dtype, jnp.float32)
        averages = step.running(mean, variance, self.momentum, dtype)
        self.mean[...], self.var[...] = jax.lax.stop_gradient(averages)
        return step.output.astype(canonicalize_dtype(x, scale, bias, dtype=self.dtype))


def _parts(layer: nnx.BatchNorm) -> tuple[Any, ...]:
    return layer.mean, layer.var, layer.scale, layer.bias


def _layer(layer: nnx.BatchNorm) -> Layer:
    return Layer._make(None if x is None else x[...] for x in _parts(layer))


def convert[M: nnx.Module](model: M) -> M:
    """Returns a copy of ``model`` in which every BatchNorm is a `FullNorm`.

    The copy has its own variables, with the same paths and values.

    Raises:
        ValueError: If the model has no BatchNorm.
    """
    model = nnx.clone(model)
    if not (layers := _layers(model).values()):
        raise nothing_to_convert(model, "flax.nnx.BatchNorm")
    for layer in layers:
        cls: Any = type(layer)
        cls = converted_class(cls, nnx.BatchNorm, FullNorm)
        object.__setattr__(layer, "__class__", cls)
    return _name_layers(model)


def adopt[M: nnx.Module](
    forward: Callable[[M, Any], Any],
    model: M,
    batches: Iterable[Any],
    *,
    progress: bool = False,
) -> M:
    """Returns a copy of a pretrained model, written in new data's statistics.

    ``forward(model, batch)`` runs it in inference mode. It gets a copy, so it may call
    ``model.eval()``. The rest is as for `compjax.linen.adopt`.
    """
    graph, state = nnx.split(convert(model))
    layers = _layers(model := nnx.clone(model))

    def pure(state: Any, batch: Any) -> None:
        forward(nnx.merge(graph, state, copy=True), batch)

    def read(path: str) -> Layer:
        return _layer(layers[path]) if path in layers else Layer._make([None] * 4)

    owners: dict[int, str] = {}
    for path, new in adopted(pure, state, batches, read, progress).items():
        for variable, value in zip(_parts(layers[path]), new, strict=True):
            if owners.setdefault(id(variable), path) != path:
                raise ValueError(
                    f"The BatchNorms {owners[id(variable)]!r} and {path!r} share a "
                    "variable, which cannot suit the statistics of both. Give each its "
                    "own, or share the whole layer."
                )
            variable.set_value(value)
    return model


def _layers(model: nnx.Module) -> dict[str, Any]:
    """Each BatchNorm, by its path."""
    nodes = {"/".join(map(str, path)): x for path, x in nnx.iter_graph(model)}
    return {path: x for path, x in nodes.items() if isinstance(x, nnx.BatchNorm)}


def _name_layers[M: nnx.Module](model: M) -> M:
    for path, layer in _layers(model).items():
        if isinstance(layer, FullNorm):
            layer._path = path
    return model


class Tracking(nnx.Variable):
    """The variable that holds a `CompositionalState`."""


class CompositionalGrad(nnx.Module):
    """Stands in for `nnx.value_and_grad`, and holds the estimates.

    ``loss, grads = grad_fn(model, batch)`` updates the model's running statistics,
    random streams and other state, as that function does. Pass the module to
    `nnx.jit` as an argument, and save it beside the optimiser. Whatever takes a
    compjax state takes this module.

    Args:
        loss_fn: ``loss_fn(model, batch)``, written as for the whole data set.
        model: The model. It is not kept.
        example_batch: A batch, or its `jax.ShapeDtypeStruct`s.
        wrt: The variables to differentiate, as for `nnx.Optimizer`.
        **options: Those of `compjax.gradient_estimator`.
    """

    def __init__(
        self,
        loss_fn: Callable[[Any, Any], Any],
        model: nnx.Module,
        example_batch: Any,
        *,
        wrt: nnx.filterlib.Filter = nnx.Param,
        **options: Any,
    ) -> None:
        self.loss_fn = nnx.static(loss_fn)
        self.wrt = nnx.static(nnx.filterlib.to_predicate(wrt))
        self.has_aux = options.pop("has_aux", False)
        self.options = nnx.static(tuple(options.items()))
        # The user's own function gives the clearest errors about what it returns.
        graph, state = nnx.split(model)
        loss_fn = loss_fn.loss_fn if isinstance(loss_fn, Marked) else loss_fn
        trace_loss(
            lambda state, batch: loss_fn(nnx.merge(graph, state, copy=True), batch),
            state,
            example_batch,
            self.has_aux,
            axes.names(options.get("axis_name")),
        )
        estimator, params, rest = self._split(model)
        self.tracking = Tracking(estimator.init(params, (example_batch, rest)))

    def __call__(self, model: nnx.Module, batch: Any) -> tuple[Any, nnx.State]:
        """Returns the loss, or ``(loss, aux)`` with `has_aux`, and the gradients."""
        estimator, params, rest = self._split(model)
        (loss, (aux, state, streams)), grads, tracking = estimator.value_and_grad(
            params, (batch, rest), self.tracking.get_value()
        )
        self.tracking.set_value(tracking)
        nnx.update(model, state)
        for variable, new in zip(_variables(batch), streams, strict=True):
            variable.update_from_state(new)
        return ((loss, aux) if self.has_aux else loss), grads

    def _split(self, model: nnx.Module) -> tuple[GradientEstimator, Any, Any]:
        """An estimator for the pure form of the loss, and that form's arguments."""
        graph, params, *rest = nnx.split(model, self.wrt, ...)

        def pure(params: Any, inputs: Any) -> Any:
            batch, rest = inputs
            model = _name_layers(nnx.merge(graph, params, *rest, copy=True))
            output = self.loss_fn(model, batch)
            loss, aux = output if self.has_aux else (output, None)
            return loss, (aux, nnx.state(model), _variables(batch))

        loss_fn: Any = pure
        if isinstance(marked := self.loss_fn, Marked):  # It must trace a pure function.
            loss_fn = Marked(pure, (marked.in_axes, None), marked.size)
        estimator = gradient_estimator(loss_fn, has_aux=True, **dict(self.options))
        return estimator, params, rest


def _variables(batch: Any) -> list[nnx.Variable]:
    """The variables in a batch, such as those of an `nnx.Rngs`."""

    def is_variable(node: Any) -> bool:
        return isinstance(node, nnx.Variable)

    return list(filter(is_variable, jax.tree.leaves(batch, is_leaf=is_variable)))
