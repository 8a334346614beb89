"""A mixture of experts with scanned layers, trained on batches from one domain each.

A balance loss on each batch forces every domain to spread over all the experts. The
same loss on the whole data set lets each domain have an expert of its own. The last
layer shows it. One layer is enough for this task, so the first need not specialise.

python mixture_of_experts.py
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import compjax

DOMAINS = EXPERTS = 4
LAYERS, WIDTH, TOKENS, STEPS = 2, 16, 32, 4000

rng = np.random.default_rng(0)
CENTRES = np.float32(rng.normal(size=(DOMAINS, WIDTH)))
MAPS = np.float32(rng.normal(size=(DOMAINS, WIDTH, WIDTH)) / WIDTH**0.5)


def sample(key, domain):
    """Tokens around a domain's centre, and targets from that domain's linear map."""
    noise = jax.random.normal(key, (TOKENS, WIDTH))
    return jnp.asarray(CENTRES)[domain] + noise, noise @ jnp.asarray(MAPS)[domain]


def model(params, x):
    """The output, and each layer's balance loss and choice of expert."""

    def layer(h, weights):
        probabilities = jax.nn.softmax(x @ weights["router"])
        choice = probabilities.argmax(-1)
        gates = probabilities * jax.nn.one_hot(choice, EXPERTS)
        outputs = jnp.einsum("tw,ewv->tev", h, weights["experts"]) + weights["biases"]
        balance = compjax.losses.load_balance(probabilities)
        return h + jnp.einsum("te,tev->tv", gates, outputs), (balance, choice)

    return jax.lax.scan(layer, x, params)


def loss(params, batch):
    output, (balance, _) = model(params, batch[0])
    return jnp.mean((output - batch[1]) ** 2) + balance.mean()


def train(rate):
    """The test error, and the share of tokens by layer, domain and expert."""
    key = jax.random.key(0)
    params = {
        "router": jax.random.normal(key, (LAYERS, WIDTH, EXPERTS)) / 100,
        "experts": jnp.zeros((LAYERS, EXPERTS, WIDTH, WIDTH)),
        "biases": jnp.zeros((LAYERS, EXPERTS, WIDTH)),
    }
    head = compjax.compositional_grad(loss, sample(key, 0), rate=rate)
    tx = optax.chain(head, optax.adam(optax.cosine_decay_schedule(1e-2, STEPS)))

    def step(carry, key):
        domain_key, token_key = jax.random.split(key)
        batch = sample(token_key, jax.random.randint(domain_key, (), 0, DOMAINS))
        updates, state = tx.update(None, carry[1], carry[0], batch=batch)
        return (optax.apply_updates(carry[0], updates), state), None

    (params, _), _ = jax.lax.scan(
        step, (params, tx.init(params)), jax.random.split(key, STEPS)
    )

    domains = jnp.repeat(jnp.arange(DOMAINS), 20)
    x, y = jax.vmap(sample)(jax.random.split(jax.random.key(1), len(domains)), domains)
    output, (_, choices) = model(params, x.reshape(-1, WIDTH))
    shares = jax.nn.one_hot(choices.reshape(LAYERS, DOMAINS, -1), EXPERTS).mean(2)
    return float(jnp.mean((output - y.reshape(-1, WIDTH)) ** 2)), np.asarray(shares)


def main():
    # At rate 1 the gradient is that of the plain mini-batch loss.
    results = {"per batch": train(rate=1), "global": train(rate="auto")}
    for name, (error, shares) in results.items():
        print(
            f"Balance {name}: test error {error:.3f}. Last layer, domains by experts:"
        )
        print(shares[-1].round(2))
    return results


if __name__ == "__main__":
    main()
