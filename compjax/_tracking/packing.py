"""Keeps a tree's small arrays end to end in one, as a call pays for each argument.

On a CPU it pays some 2 µs, where a whole tiny step takes 25. The key of the joint array
lists the shapes, as in ``(96)(8x8)()(apart)``, so a checkpoint describes itself. An
array that is wide, or of another type than the first, stays apart under its position.
"""

import functools
import math
import re
from typing import Any

import jax
import jax.numpy as jnp

from compjax._jaxpr.marker import Shape
from compjax._jaxpr.steering import WIDE

type Packed = dict[str, Any]


def pack(tree: Any, lanes: int = 0) -> Packed:
    """The packed form of a tree whose arrays lead with ``lanes`` axes of `vmap`."""
    leaves = jax.tree.leaves(tree)
    joint, apart, key = [], {}, ""
    for position, x in enumerate(leaves):
        shape = x.shape[lanes:]
        if math.prod(shape) > WIDE or x.dtype != leaves[0].dtype:
            apart[str(position)], key = x, f"{key}(apart)"
        else:
            joint.append(x)
            key += f"({'x'.join(map(str, shape))})"
    return {key: _join(joint, lanes), **apart} if joint else apart


@functools.partial(jax.jit, static_argnames=["lanes"])
def _join(arrays: list[jax.Array], lanes: int) -> jax.Array:
    return jnp.concatenate([x.reshape(*x.shape[:lanes], -1) for x in arrays], lanes)


def unpack(packed: Packed, structure: Any) -> Any:
    """The inverse of `pack`. Leading axes, as from `vmap`, go to every array."""
    leaves = {}
    for key, wrapped in packed.items():
        (x,) = jax.tree.leaves(wrapped)  # NNX wraps each array in a variable.
        if key.isdigit():
            leaves[int(key)] = x
        elif isinstance(x, jax.ShapeDtypeStruct):
            leaves |= _split.eval_shape(x, key)
        else:
            leaves |= _split(x, key)
    return jax.tree.unflatten(structure, [leaves[i] for i in sorted(leaves)])


@functools.partial(jax.jit, static_argnames=["key"])
def _split(joint: jax.Array, key: str) -> dict[int, jax.Array]:
    shapes: dict[int, Shape] = {
        position: tuple(map(int, re.findall(r"\d+", text)))
        for position, text in enumerate(re.findall(r"\((.*?)\)", key))
        if text != "apart"
    }
    sizes = list(map(math.prod, shapes.values()))
    pieces = zip(shapes, jax.lax.split(joint, sizes, joint.ndim - 1), strict=True)
    return {i: x.reshape(joint.shape[:-1] + shapes[i]) for i, x in pieces}
