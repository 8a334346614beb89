"""One spelling for the trees that Orbax, msgpack and pickle give back."""

from typing import Any

import jax

type Path = tuple[str, ...]
type Plain = Any
"""Nested dicts with strings for keys, and arrays for leaves."""


def spelled(keys: Any) -> Path:
    """A pytree's path, whatever sort of container each key belongs to."""
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def to_plain(tree: Any) -> Plain:
    """Any pytree as a `Plain` one. A node with no leaves is left out."""
    root: dict[str, Any] = {}
    for keys, leaf in jax.tree.leaves_with_path([tree]):
        *folders, name = spelled(keys)
        node = root
        for folder in folders:
            node = node.setdefault(folder, {})
        node[name] = leaf
    return root.get("0", {})
