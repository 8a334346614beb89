"""`surrogate` and `input_grad`, and what they let other methods do."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import compjax
from tests.helpers import (
    X,
    assert_close,
    assert_settles,
    normal,
    pick,
    replay,
    settle,
    split,
    squared_gap,
)

ROWS = normal(0, 16, 3) + 1
DATA = ROWS, ROWS[:, 0] * ROWS[:, 1], normal(1, 16) > -0.3
W = normal(2, 3, 2) / 2


def normalised(w, batch):
    hidden = jnp.tanh(compjax.standardize(batch[0] @ w, 0))
    return jnp.mean((compjax.standardize(hidden.prod(1), 0) - batch[1]) ** 2)


def masked(w, batch):
    x, y, mask = batch
    hidden = compjax.standardize(x @ w, 0, where=mask[:, None])
    return compjax.mean((hidden.prod(1) - y) ** 2, where=mask)


def scanned(w, batch):
    def layer(h, column):
        return jnp.tanh(compjax.standardize(h + batch[0] @ column, 0)), None

    return jnp.mean((jax.lax.scan(layer, batch[1], w.T)[0] - batch[1]) ** 2)


def nested_means(w, batch):
    inner = compjax.mean(batch[0] @ w[:, 0])
    return compjax.mean(batch[0] @ w[:, 1] + inner) ** 2


LOSSES = {
    "normalised": normalised,
    "masked": masked,
    "scanned": scanned,
    "nested means": nested_means,
    "tilted": lambda w, b: compjax.logmeanexp(b[0] @ w),
    "correlation": lambda w, b: compjax.covariance(b[0] @ w).correlation()[0, 1],
    "multiplier": lambda w, b: w[0, 0] * compjax.mean(b[0] @ w),
    "marked": compjax.mark(lambda w, b: (b[0] @ w).mean() / (b[0] @ w).std()),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_mean_over_rows_with_the_full_datas_value_and_gradient(name):
    loss = LOSSES[name]
    state = settle(loss, W, split(DATA, 4), passes=1000)[2]

    @jax.jit
    def found(w):
        by_row = jax.value_and_grad(compjax.surrogate(loss, state, splits=4))
        by_batch = jax.value_and_grad(compjax.surrogate(loss, state, splits=1))
        each = jax.vmap(by_row, (None, 0))(w, split(DATA, 1))
        return each, by_batch(w, pick(DATA, slice(4)))

    each, batch = found(W)
    value, grads = jax.value_and_grad(loss)(W, DATA)
    assert_close(each[0].mean(), value, rtol=0.01)
    assert optax.tree.norm(each[1].mean(0) - grads) < 0.01 * optax.tree.norm(grads)
    assert_close(
        batch, jax.tree.map(lambda x: x[:4].mean(0), each), rtol=1e-3, atol=1e-5
    )


@pytest.mark.parametrize("name", ["normalised", "nested means", "multiplier"])
def test_its_gradient_is_the_slope_of_its_value_as_a_line_search_needs(name):
    loss = LOSSES[name]
    held = jax.jit(compjax.surrogate(loss, settle(loss, W, split(DATA, 4), 50)[2]))
    batch, move = pick(DATA, slice(2)), 3e-3 * normal(3, 3, 2)
    rise = (held(W + move, batch) - held(W - move, batch)) / 2
    assert_close(rise, jnp.vdot(jax.grad(held)(W, batch), move), rtol=0.01)


def test_the_loss_scale_and_aux():
    def loss(w, batch):
        return batch[1] * normalised(w, batch[0]), batch[0][1]

    batches = split(DATA, 4), jnp.full(4, 1024.0)
    state = settle(loss, W, batches, 1000, has_aux=True)[2]
    grads, aux = jax.grad(compjax.surrogate(loss, state), has_aux=True)(W, (DATA, 2.0))
    assert_close(
        (grads, aux), (2 * jax.grad(normalised)(W, DATA), DATA[1]), rtol=0.02, atol=0.01
    )


def test_no_gradient_while_the_step_has_none():
    state = replay(normalised, W, pick(split(DATA, 1), slice(1)))[2]
    assert not jax.grad(compjax.surrogate(normalised, state))(W, DATA).any()


def test_a_divisor_that_is_still_zero_is_treated_as_in_the_step():
    def loss(w, batch):
        return compjax.mean(w * batch[0]) / (compjax.mean(batch[1]) + 1e-8)

    batch = jnp.ones(64), jnp.zeros(64)
    _, grads, state = replay(loss, 1.0, split(batch, 64))
    assert_close(jax.grad(compjax.surrogate(loss, state))(1.0, batch), grads[0])


def test_refusals():
    def state_of(loss):
        return replay(loss, W, split(DATA, 4))[2]

    def table(w, batch):
        ids = (batch[1] > 0).astype(int)
        return jnp.mean(compjax.mean(batch[0] @ w, 1, index=ids, size=2) ** 2)

    with pytest.raises(ValueError, match="taken no step"):
        compjax.surrogate(
            squared_gap, compjax.gradient_estimator(squared_gap).init(1.0, X)
        )
    with pytest.raises(ValueError, match=r"has a mask.*splits=1"):
        compjax.surrogate(masked, state_of(masked))
    with pytest.raises(ValueError, match="splits must be"):
        compjax.surrogate(masked, state_of(masked), splits=0)
    with pytest.raises(ValueError, match="has index="):
        compjax.surrogate(table, state_of(table))
    with pytest.raises(ValueError, match="another loss"):
        compjax.surrogate(nested_means, state_of(normalised))(W, DATA)


# The recipes of docs/surrogate.md, on a network with one normalised layer.
INPUTS = normal(4, 1024, 4) + 1
LABELS = jnp.float32(INPUTS[:, 0] * INPUTS[:, 1] + normal(5, 1024) > 1)
START = normal(6, 6, 8) / 2  # Four rows of a kernel, a bias, and the output's weights.


def classifier(w, batch):
    hidden = jax.nn.relu(compjax.standardize(batch[0] @ w[:4], 0) + w[4])
    return optax.sigmoid_binary_cross_entropy(hidden @ w[5], batch[1]).mean()


def run(step, opt_state, size, steps):
    """Runs ``step(w, opt_state, held, grads, batch)`` after each of compjax's."""
    estimator = compjax.gradient_estimator(classifier)

    def advance(carry, rows):
        (w, opt_state, state), batch = carry, (INPUTS[rows], LABELS[rows])
        _, grads, state = estimator.value_and_grad(w, batch, state)
        held = compjax.surrogate(classifier, state)
        updates, opt_state, kept = step(w, opt_state, held, grads, batch)
        return (w + updates, opt_state, state), (w, kept)

    rows = np.random.default_rng(0).integers(1024, size=(steps, size))
    first = START, opt_state, estimator.init(START, (INPUTS, LABELS))
    return rows, *jax.lax.scan(advance, first, rows)[1]


def test_private_aggregation_gets_each_rows_true_gradient():
    def total(copies):  # Each row has its own copy of the parameters.
        h = jnp.einsum("ni,nij->nj", INPUTS, copies[:, :4])
        h = jax.nn.relu((h - h.mean(0)) / jnp.sqrt(h.var(0) + 1e-5) + copies[:, 4])
        return optax.sigmoid_binary_cross_entropy(
            (h * copies[:, 5]).sum(1), LABELS
        ).sum()

    def step(w, opt_state, held, _, batch):
        each = jax.vmap(jax.grad(held), (None, 0))(w, split(batch, 1))
        return *tx.update(each, opt_state), each

    aggregate = optax.contrib.differentially_private_aggregate(
        2.0, 1.0, jax.random.key(0)
    )
    tx = optax.chain(aggregate, optax.adam(1e-2))
    rows, ws, each = run(step, tx.init(START), 256, 300)
    for k in range(20, 300, 40):
        true = jax.grad(total)(jnp.tile(ws[k], (1024, 1, 1)))[rows[k]]
        assert jnp.linalg.norm(each[k] - true) < 0.25 * jnp.linalg.norm(true)
    before, after = (classifier(w, (INPUTS, LABELS)) for w in (START, ws[-1]))
    assert after < before - 0.1


def test_sam_at_batch_two_ends_near_sam_on_all_the_data():
    def sam(steps):
        ascent = optax.chain(optax.contrib.normalize(), optax.sgd(0.05))
        descent = optax.adam(optax.cosine_decay_schedule(1e-2, steps))
        return optax.contrib.sam(descent, ascent, opaque_mode=True)

    def step(w, opt_state, held, grads, batch):
        return *sam(4000).update(
            grads, opt_state, w, grad_fn=lambda w, _: jax.grad(held)(w, batch)
        ), None

    def plain(w, opt_state, held, grads, batch):
        gradient = jax.grad(lambda w, _=None: classifier(w, batch))
        return *sam(4000).update(gradient(w), opt_state, w, grad_fn=gradient), None

    def exact(*args):
        return plain(*args[:-1], (INPUTS, LABELS))

    found, peer, expected = (
        classifier(run(f, sam(4000).init(START), 2, 4000)[1][-1], (INPUTS, LABELS))
        for f in (step, plain, exact)
    )
    assert abs(found - expected) < (peer - expected) / 3


def penalty(slopes):
    return jnp.mean((jnp.linalg.norm(slopes, axis=1) - 1) ** 2)


def test_a_gradient_penalty_through_a_full_norm_critic():
    nn = pytest.importorskip("flax.linen")
    critic = nn.Sequential([nn.Dense(8), nn.BatchNorm(False), nn.tanh, nn.Dense(1)])
    critic = compjax.linen.convert(critic)
    variables = critic.init(jax.random.key(0), ROWS)

    def score(params, x):
        return critic.apply({**variables, "params": params}, x, mutable=True)[0].sum()

    def loss(params, x):
        return penalty(compjax.input_grad(lambda x: score(params, x))(x))

    def by_hand(params, x):  # The chain rule, with the statistics outside it.
        first, norm, last = params.values()
        h = x @ first["kernel"] + first["bias"]
        factor = norm["scale"] / jnp.sqrt(h.var(0) + 1e-5)
        slope = 1 - jnp.tanh((h - h.mean(0)) * factor + norm["bias"]) ** 2
        return penalty((slope * factor * last["kernel"][:, 0]) @ first["kernel"].T)

    params = variables["params"]
    found, expected = (jax.value_and_grad(f)(params, ROWS) for f in (loss, by_hand))
    assert_close(found, expected, rtol=1e-4, atol=1e-5)
    state = assert_settles(loss, params, ROWS, 2, passes=1000)
    assert_close(
        jax.grad(compjax.surrogate(loss, state))(params, ROWS),
        expected[1],
        rtol=0,
        atol=0.01,
    )

    plain = compjax.gradient_estimator(lambda p, x: penalty(jax.grad(score, 1)(p, x)))
    with pytest.raises(ValueError, match=r"Use compjax\.input_grad"):
        plain.init(params, ROWS)


def test_input_grad_through_a_scan_a_mask_and_a_named_axis():
    mask = DATA[2]

    def score(x):
        def layer(h, _):
            return compjax.standardize(h, 0, where=mask[:, None], epsilon=0) * 2, None

        h = jax.lax.scan(layer, x, length=2)[0]
        h = jax.vmap(
            lambda h: h * compjax.mean(h**2, (), axis_name="i"), axis_name="i"
        )(h)
        return h.sum(), h

    slopes, _ = compjax.input_grad(score, has_aux=True)(ROWS)
    h = 2 * (ROWS - ROWS[mask].mean(0)) / ROWS[mask].std(0)
    expected = 2 / ROWS[mask].std(0) * (h**2).mean(0)
    assert_close(slopes, jnp.broadcast_to(expected, ROWS.shape), rtol=1e-4)
