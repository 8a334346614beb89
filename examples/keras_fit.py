"""Trains an unedited Keras BatchNormalization model at batch 2, through `fit`.

KERAS_BACKEND=jax python keras_fit.py
"""

import tempfile

import jax
import keras
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import compjax

EPOCHS = 8


class Trainer(keras.Model):
    """Fits a model with compjax's gradient. The model itself stays as it is."""

    def __init__(self, model, loss, example_batch):
        super().__init__()
        self.model = model

        def loss_fn(params, batch):
            (x, y), others = batch
            output, others, penalties = model.stateless_call(
                params, others, x, training=True, return_losses=True
            )
            return loss(y, output) + sum(penalties), others

        # The batch is the rows, and then the variables that are not trained.
        marked = compjax.mark(loss_fn, in_axes=(0, None))
        estimator = compjax.gradient_estimator(marked, has_aux=True)
        params = [v.value for v in model.trainable_variables]
        others = [v.value for v in model.non_trainable_variables]
        state = estimator.init(params, (example_batch, others))

        # Keras carries compjax's state from step to step, as this model's own weights.
        leaves, self.structure = jax.tree.flatten(state)
        self.value_and_grad = estimator.value_and_grad
        for x in leaves:
            self.add_weight(x.shape, "zeros", x.dtype, trainable=False).assign(x)
        self.built = True

    def call(self, x):
        return self.model(x)

    def train_step(self, state, data):
        params, weights, slots, metrics = state
        own = self.structure.num_leaves
        (loss, others), grads, tracking = self.value_and_grad(
            params, (data, weights[own:]), self.structure.unflatten(weights[:own])
        )
        params, slots = self.optimizer.stateless_apply(slots, grads, params)
        weights = jax.tree.leaves(tracking) + others
        metrics = self.metrics[0].stateless_update_state(metrics, loss)
        logs = {"loss": self.metrics[0].stateless_result(metrics)}
        return logs, (params, weights, slots, metrics)


def main():
    images, labels = load_digits(return_X_y=True)
    x, test_x, y, test_y = train_test_split(
        np.float32(images) / 16, labels, random_state=0
    )
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((64,))])
    for _ in range(3):
        model.add(keras.layers.Dense(32))
        model.add(keras.layers.BatchNormalization())
        model.add(keras.layers.ReLU())
    model.add(keras.layers.Dense(10))

    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    trainer = Trainer(model, loss, (x[:2], y[:2]))
    schedule = keras.optimizers.schedules.CosineDecay(3e-3, EPOCHS * len(x) // 2)
    trainer.compile(keras.optimizers.Adam(schedule))
    trainer.fit(x, y, batch_size=2, epochs=EPOCHS, verbose=2)

    # Saving and serving are Keras's own.
    with tempfile.TemporaryDirectory() as folder:
        model.save(f"{folder}/digits.keras")
        model = keras.saving.load_model(f"{folder}/digits.keras")
    accuracy = (model.predict(test_x, verbose=0).argmax(1) == test_y).mean()
    print(f"Test accuracy: {accuracy:.1%}")

    dense, norm, *_ = model.layers
    return accuracy, dense(x), norm.moving_mean.value, norm.moving_variance.value


if __name__ == "__main__":
    main()
