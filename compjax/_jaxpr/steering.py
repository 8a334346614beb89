"""Every trick that steers XLA. None changes a result, beyond rounding.

On a CPU each distinct kernel takes some 12 ms to compile, while equal ones are shared.
On a GPU each costs a launch. Each trick gives what it saves, on JAX 0.11.2.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.flatten_util import ravel_pytree
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding, PartitionSpec

from compjax._jaxpr import axes as named
from compjax._jaxpr.body import equations

WIDE = 4096
"""An array with more entries than this is never copied to lie beside others."""

RUN_ONCE = {"xla_backend_optimization_level": 0}
"""Compiler options for a program that takes longer to optimise than to run."""

_together_p = core.Primitive("compjax_together")
_together_p.multiple_results = True


def together[T](tree: T) -> T:
    """The identity. A CPU computes the tree in one kernel, and its cotangent in one.

    XLA would give each division a kernel of its own, and copy the cheap operations
    into every kernel that reads them, the large ones too: 8% of the step of a dense
    network. A GPU fuses them well as it is, and under `vmap` they are better apart.
    """
    leaves, structure = jax.tree.flatten(tree)
    if any(jnp.size(x) > WIDE for x in leaves):
        return tree
    return jax.tree.unflatten(structure, _together_p.bind(*leaves))


def _joined(*arrays: jax.Array) -> Sequence[jax.Array]:
    flat, unravel = ravel_pytree(arrays)
    return unravel(lax.optimization_barrier(flat))


def _linear(arrays: Sequence[Any], *_: Any) -> list[Any]:
    """`together` on the tangents or cotangents that are not known to be 0."""
    real = together({i: x for i, x in enumerate(arrays) if type(x) is not ad.Zero})
    return [real.get(i, x) for i, x in enumerate(arrays)]


_together_p.def_impl(lambda *arrays: arrays)
_together_p.def_abstract_eval(lambda *arrays: arrays)
ad.primitive_jvps[_together_p] = lambda xs, tangents: (together(xs), _linear(tangents))
ad.primitive_transposes[_together_p] = _linear
batching.primitive_batchers[_together_p] = lambda arrays, dims: (arrays, dims)
mlir.register_lowering(_together_p, lambda _, *arrays: arrays)
mlir.register_lowering(_together_p, mlir.lower_fun(_joined), platform="cpu")


def finished[T](tree: T) -> T:
    """`together`, and on any device what reads the tree computes none of it again.

    A GPU would redo a layer's cotangent where it writes the state, and so copy the
    layer's scale before it updates that: 14 more kernels in ResNet-50.
    """
    return lax.optimization_barrier(together(tree))


def sums(*arrays: jax.Array) -> Sequence[jax.Array]:
    """The sums along the last axis of small arrays of one shape, in one kernel.

    That saves a tenth of the time that a small loss takes to compile on a CPU.
    """
    arrays = tuple(lax.convert_element_type(x, np.float32) for x in arrays)
    zeros = (np.float32(0),) * len(arrays)
    return lax.reduce(arrays, zeros, _add, (arrays[0].ndim - 1,))


def _add(a: Any, b: Any) -> Any:
    return tuple(map(lax.add, a, b))


def anywhere(flags: Sequence[Any]) -> Any:
    """Whether any entry of any array is true.

    XLA turns `any` into a chain of ors, and copies that into every kernel that reads
    it, so compilation grows with the square of the markers. A sum of the stacked
    flags, cast after stacking, gets a kernel of its own.
    """
    flags = [jnp.any(x) if jnp.ndim(x) else x for x in flags]
    if len(flags) < 2:
        return flags[0] if flags else np.False_
    return jnp.stack(flags).astype(jnp.float32).sum() > 0


def zeroed[T](condition: Any, tree: T) -> T:
    """The tree, or zeros where the scalar ``condition`` holds.

    A literal 0 is merged with the zeros that a scan's gradient starts from, and a GPU
    then holds a second copy of that: 1.24 times the memory of a scanned model.
    """
    condition = together(condition)
    zero = functools.cache(lambda dtype: jnp.logical_not(condition).astype(dtype))
    return jax.tree.map(
        lambda x: lax.select(condition, jnp.full_like(x, zero(x.dtype)), x), tree
    )


def typical(x: jax.Array, axes: Sequence[int]) -> jax.Array | None:
    """A centre for a variance that takes no pass over ``x``: the median of 3 values.

    A variance about it cancels no more than the data's own outliers do. With it, a GPU
    moves as many bytes in ResNet-50 as for BatchNorm's uncentred variance. It is None
    where there are no values or a symbolic number, or an explicit mesh has split them.
    """
    spec = jax.typeof(x).sharding.spec
    if any(spec[i] or not isinstance(x.shape[i], int) or not x.shape[i] for i in axes):
        return None

    def at(quarter: int) -> jax.Array:
        start = [n * quarter // 4 if i in axes else 0 for i, n in enumerate(x.shape)]
        stop = [start[i] + 1 if i in axes else n for i, n in enumerate(x.shape)]
        return lax.slice(x, start, stop)

    a, b, c = map(at, (1, 2, 3))
    return lax.clamp(lax.min(a, b), c, lax.max(a, b))


def gather[T](tree: T, names: named.Names) -> T:
    """Stacks every shard's arrays, in one collective.

    Pooling moments by sums takes two: 10 collectives in three layers, and not 7.
    """
    stacked = jax.tree.map(lambda x: x[None], tree)
    return _in_one_array(lambda x: named.gather(x[0], names), stacked)


def shards(x: jax.Array, axis: int) -> int:
    """Into how many equal parts `jit` may have split an axis of ``x``, at most."""
    sharding = jax.typeof(x).sharding
    names = named.names(sharding.spec[axis]) or sharding.mesh.auto_axes
    devices = math.prod(sharding.mesh.shape[name] for name in names)
    return math.gcd(x.shape[axis], devices) if devices > 1 and x.size else 1


def replicate[T](tree: T) -> T:
    """Gives every device all of arrays that lead with `shards`: `gather` in `jit`."""

    def whole(x: jax.Array) -> jax.Array:
        mesh = jax.typeof(x).sharding.mesh
        if mesh.explicit_axes:
            return x
        return lax.with_sharding_constraint(x, NamedSharding(mesh, PartitionSpec()))

    return _in_one_array(whole, jax.tree.map(named.replicate, tree))


def _in_one_array[T](collect: Callable[[jax.Array], jax.Array], tree: T) -> T:
    leaves, structure = jax.tree.flatten(tree)
    joint = collect(jnp.concatenate([x.reshape(len(x), -1) for x in leaves], 1))
    pieces = lax.split(joint, [x[0].size for x in leaves], 1)
    pairs = zip(pieces, leaves, strict=True)
    leaves = [a.reshape(-1, *b.shape[1:]) for a, b in pairs]
    return jax.tree.unflatten(structure, leaves)


def slow_in_a_loop(jaxpr: Any) -> bool:
    """Whether to call a program from Python, and not from a compiled loop.

    On a CPU, a convolution's gradient is some 30 times slower inside one.
    """
    return jax.default_backend() == "cpu" and any(
        eqn.primitive is lax.conv_general_dilated_p for eqn in equations(jaxpr)
    )
