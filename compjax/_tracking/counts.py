"""How much data an estimate rests on, and so how much the newest batch counts."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from compjax._markers.kinds import divide, lerp, where


def weigh(
    age: jax.Array, mass: jax.Array, weight: jax.Array, rate: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The rate, the new moving count and the gain, for a batch of ``weight`` values.

    No rate is below 1/k, so an average is never biased towards its initial 0.
    """
    rate = jnp.maximum(rate, 1 / (age + 1))
    mass = lerp(mass, weight, rate)
    return rate, mass, jnp.minimum(divide(rate * weight, mass), 1)


class Counts(NamedTuple):
    """The numbers of values that an estimate has seen. Padding is not among them.

    Attributes:
        age: The steps since the first value. In float32 it stops at 2**24, harmlessly.
        mass: The moving average of the number of values in a batch.
        run: The sum of the latest departures from ``mass``, while they keep a sign.
        earlier_runs: The sum of the squares of all earlier runs.
    """

    age: jax.Array
    mass: jax.Array
    run: jax.Array
    earlier_runs: jax.Array

    def add(
        self, weight: jax.Array, rate: jax.Array
    ) -> tuple[Self, jax.Array, jax.Array]:
        """The counts after a batch of ``weight`` values, its rate, and its gain."""
        rate, mass, gain = weigh(self.age, self.mass, weight, rate)
        departure = weight - mass
        ended = where(departure * self.run < 0, self.run, 0)
        counts = self._replace(
            age=where(weight > 0, self.age + 1, self.age + jnp.sign(self.age)),
            mass=mass,
            run=self.run - ended + departure,
            earlier_runs=self.earlier_runs + ended**2,
        )
        return counts, rate, gain

    def importance(self, weight: jax.Array) -> jax.Array:
        """The weight of the latest batch in the gradient: its size over the usual one.

        A run that dwarfs all earlier ones is a lasting change of batch size. The new
        size is then the usual one, though ``mass`` has yet to reach it.
        """
        recurring = 1 - divide(self.run**2, self.run**2 + self.earlier_runs)
        ratio = where(weight > 0, divide(weight, self.mass), 1)
        return where(weight > 0, ratio**recurring, 0)
