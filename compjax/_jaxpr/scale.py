"""Finds the settings that multiply the whole loss, as a loss scale does."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from compjax._jaxpr.body import Body, Site, bind, equations, parse, walk
from compjax._jaxpr.interpreter import Program
from compjax._jaxpr.roles import LINEAR, settings


@dataclasses.dataclass(frozen=True, eq=False)
class _Setting:
    value: Any


type _Factors = tuple[tuple[_Setting, int], ...]  # Each with the power 1 or -1.


class _Term(NamedTuple):
    """What is known of one value."""

    factors: _Factors = ()  # Common to all its parts that have a gradient.
    trained: bool = False
    value: Any = None  # For a scalar that settings and constants alone decide.


def _setting(value: Any) -> _Term:
    return _Term(((_Setting(value), 1),), value=value)


def _is_traced_scalar(x: Any) -> bool:
    traced = isinstance(x, jax.core.Tracer) and not x.shape
    return traced and jnp.issubdtype(x.dtype, jnp.floating)


def uses_float16(jaxpr: Any) -> bool:
    """Whether any value in a trace has that type, which overflows in ordinary use."""
    values = (v.aval for eqn in equations(jaxpr) for v in eqn.outvars)
    return any(getattr(x, "dtype", None) == jnp.float16 for x in values)


def loss_scale(program: Program, params: Any, batch: Any) -> jax.Array | None:
    """The product of the settings that multiply the loss, or None if none does."""
    leaves = list(zip(jax.tree.leaves(batch), settings(batch), strict=True))
    closed_over = [x for x in program.body.consts if _is_traced_scalar(x)]
    if closed_over and not uses_float16(program.jaxpr):
        closed_over = []  # With no need of a scale, it is more likely a row's weight.
    if not closed_over and not any(is_setting for _, is_setting in leaves):
        return None

    def constant(x: Any) -> _Term:
        if any(x is setting for setting in closed_over):
            return _setting(x)
        return _Term(value=None if jnp.ndim(x) else x)

    def run(body: Body, args: Sequence[_Term]) -> list[_Term]:
        return walk(body, args, constant, apply)

    def apply(eqn: Any, site: Site, operands: list[_Term]) -> Sequence[_Term]:
        name, scaled = eqn.primitive.name, any(x.factors for x in operands)
        if scaled and name in ("jit", "remat2"):
            return run(parse(eqn.params["jaxpr"])[0], operands)
        if isinstance(site, int) and eqn.params["marker"].kind.linear:
            name, operands = "reduce_sum", operands[:1]
        factors = tuple(dict.fromkeys(_factors(name, operands)))
        values = [x.value for x in operands]
        scalar = [getattr(v.aval, "shape", None) for v in eqn.outvars] == [()]
        known = site is None and all(value is not None for value in values)
        if scalar and known and not eqn.effects:
            (value,) = bind(eqn, values)
            new = scaled and not factors
            return [_setting(value) if new else _Term(factors, value=value)]
        return [_Term(factors, any(x.trained for x in operands))] * len(eqn.outvars)

    args = [_Term(trained=True) for _ in jax.tree.leaves(params)]
    args += [_setting(x) if is_setting else _Term() for x, is_setting in leaves]
    factors = run(program.body, args)[0].factors
    powers = [jnp.asarray(x.value, jnp.float32) ** power for x, power in factors]
    return math.prod(powers[1:], start=powers[0]) if powers else None


def _factors(primitive: str, operands: Sequence[_Term]) -> _Factors:
    if primitive == "mul":
        return operands[0].factors + operands[1].factors
    if primitive == "div":
        return operands[0].factors + tuple((x, -n) for x, n in operands[1].factors)
    if primitive in LINEAR:  # A constant that is added changes no gradient.
        terms = [x for x in operands if x.trained] or operands
        return tuple(f for f in terms[0].factors if all(f in x.factors for x in terms))
    return ()
