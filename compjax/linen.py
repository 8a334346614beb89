"""Full Normalization for Flax linen."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.linen.dtypes import canonicalize_dtype
from numpy.lib.array_utils import normalize_axis_tuple

from compjax._markers.adoption import adopted
from compjax._markers.normalization import (
    Layer,
    adopting,
    conversion,
    full_norm,
    nothing_to_convert,
    show,
)

__all__ = ["FullNorm", "adopt", "convert"]

_BATCH_NORM_CALL: Any = nn.BatchNorm.__call__.__wrapped__  # type: ignore[attr-defined]

_VARIABLES = [
    ("batch_stats", "mean"),
    ("batch_stats", "var"),
    ("params", "scale"),
    ("params", "bias"),
]


def _call(
    layer: nn.BatchNorm,
    x: jax.Array,
    use_running_average: bool | None = None,
    *,
    mask: jax.Array | None = None,
) -> jax.Array:
    """`nn.BatchNorm.__call__` with marked statistics."""
    frozen = nn.merge_param(
        "use_running_average", layer.use_running_average, use_running_average
    )
    options: Any = {
        "path": "/".join(layer.path),
        "epsilon": layer.epsilon,
        "mask": mask,
    }
    if frozen:
        output = _BATCH_NORM_CALL(layer, x, use_running_average, mask=mask)
        if adopting.value:
            kept: Any = [layer.get_variable("batch_stats", k) for k in ("mean", "var")]
            show(x, layer.axis, tuple(kept), **options)
        return output

    shape = [x.shape[axis] for axis in sorted(normalize_axis_tuple(layer.axis, x.ndim))]
    dtype, stored = layer.dtype or x.dtype, layer.param_dtype
    if layer.force_float32_reductions:
        dtype, stored = jnp.promote_types(dtype, jnp.float32), jnp.float32
    mean = layer.variable("batch_stats", "mean", jnp.zeros, shape, stored)
    variance = layer.variable("batch_stats", "var", jnp.ones, shape, stored)
    scale = bias = None
    if layer.use_scale:
        scale = layer.param("scale", layer.scale_init, shape, layer.param_dtype)
    if layer.use_bias:
        bias = layer.param("bias", layer.bias_init, shape, layer.param_dtype)

    training = not layer.is_initializing()
    step = full_norm(
        jnp.asarray(x, dtype),
        layer.axis,
        Layer(mean.value, variance.value, scale, bias),
        axis_name=layer.axis_name if training else None,
        axis_index_groups=layer.axis_index_groups,
        **options,
    )
    if training:
        averages = step.running(mean.value, variance.value, layer.momentum, dtype)
        mean.value, variance.value = averages
    return step.output.astype(canonicalize_dtype(x, scale, bias, dtype=layer.dtype))


class FullNorm(nn.BatchNorm):
    """`flax.linen.BatchNorm` with its batch statistics marked.

    It has the same arguments, variables and automatic name (``BatchNorm_0``), so
    checkpoints load both ways. Outside a compjax transformation it is BatchNorm.
    Inside one it normalises with the tracked full-data moments, and those feed its
    running averages. The variance is always centred, whatever `use_fast_variance`.
    """

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        use_running_average: bool | None = None,
        *,
        mask: jax.Array | None = None,
    ) -> jax.Array:
        """Normalises ``x``. See `flax.linen.BatchNorm`."""
        return _call(self, x, use_running_average, mask=mask)


FullNorm.__name__ = nn.BatchNorm.__name__  # Flax names a layer's variables by this.


class _Interceptor:
    """Runs every BatchNorm as FullNorm, and remembers whether it met one."""

    found = False

    def __call__(self, call: Any, args: Any, kwargs: Any, context: Any) -> Any:
        self.found |= isinstance(context.module, nn.BatchNorm)
        if context.orig_method.func is _BATCH_NORM_CALL:
            return _call(context.module, *args, **kwargs)
        return call(*args, **kwargs)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with conversion(self), nn.intercept_methods(self):
            yield


def convert[M: nn.Module](model: M) -> M:
    """Returns a copy of ``model`` in which every BatchNorm runs as `FullNorm`.

    The copy is used like the original, with the same variables.

    Raises:
        ValueError: From the copy's ``init`` or ``apply``, if the model has no
            BatchNorm. A linen model's layers are not known until it runs.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"convert needs an instance of a linen Module, not {model!r}.")
    cls, interceptor = type(model), _Interceptor()

    def intercepted(method: Callable[..., Any], check: bool) -> Callable[..., Any]:
        @nn.nowrap
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            with interceptor.active():
                result = method(*args, **kwargs)
            # Another method, such as an encoder's, may have no BatchNorm of its own.
            if check and not interceptor.found and kwargs.get("method") is None:
                raise nothing_to_convert(model, "flax.linen.BatchNorm")
            return result

        return functools.update_wrapper(wrapper, method, updated=())

    # The model's own methods cover its use as a submodule, and after `bind`.
    methods = {
        name: intercepted(method, check=False)
        for name, method in inspect.getmembers_static(cls, inspect.isfunction)
        if name == "__call__" or not (name.startswith("_") or hasattr(nn.Module, name))
    }
    for name in ("apply", "init_with_output"):
        methods[name] = intercepted(getattr(cls, name), check=True)
    methods["__reduce_ex__"] = nn.nowrap(
        lambda self, _: (convert, (_recast(self, cls),))
    )
    return _recast(model, type(cls.__name__, (cls,), methods))


def adopt[V](
    forward: Callable[[V, Any], Any],
    variables: V,
    batches: Iterable[Any],
    *,
    progress: bool = False,
) -> V:
    """Returns a pretrained model's variables, written in new data's statistics.

    Call it before fine-tuning. Each BatchNorm's running averages become the moments of
    its input on ``batches``, and its scale and bias change so that the model computes
    what it did. Training then starts from the pretrained function.

    Args:
        forward: ``forward(variables, batch)``, which runs the model in inference mode.
        variables: The dict with ``"params"`` and ``"batch_stats"``.
        batches: The new data. It is read once, and may be ragged.
        progress: Whether to show a bar. It needs `tqdm`.

    Raises:
        ValueError: With its path, for a layer that lacks a scale or a bias.
    """

    def intercepted(variables: V, batch: Any) -> Any:
        with _Interceptor().active():
            return forward(variables, batch)

    keyed, structure = jax.tree.flatten_with_path(variables)
    # A leaf may lie in a box, such as `nn.Partitioned`, whose own key is left out.
    names = [
        "/".join(str(k.key) for k in keys if hasattr(k, "key")) for keys, _ in keyed
    ]
    leaves, places = [x for _, x in keyed], {name: i for i, name in enumerate(names)}

    def find(path: str) -> list[int | None]:
        return [places.get("/".join(filter(None, (a, path, b)))) for a, b in _VARIABLES]

    def read(path: str) -> Layer:
        return Layer._make(None if i is None else leaves[i] for i in find(path))

    for path, layer in adopted(intercepted, variables, batches, read, progress).items():
        for place, value in zip(find(path), layer, strict=True):
            leaves[cast(int, place)] = value
    return jax.tree.unflatten(structure, leaves)


def _recast[M: nn.Module](model: M, cls: type[M]) -> M:
    """A shallow copy of another class. Calling the class would register a new child."""
    new = object.__new__(cls)
    vars(new).update(vars(model))
    return new
