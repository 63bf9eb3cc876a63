"""Trains a spatial transformer in Equinox to turn rotated faces upright again."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import skimage

import megjax


def rotate(face: jax.Array, angle: jax.Array) -> jax.Array:
    """Equinox modules take one sample, so megjax gets a batch of one and `vmap` does the rest."""
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    grid = megjax.affine_grid(jnp.array([[[cos, -sin, 0], [sin, cos, 0]]]), face.shape[1:])
    return megjax.grid_sample(face[None], grid, padding_mode="reflection")[0]


class Straightener(eqx.Module):
    conv: eqx.nn.Conv2d
    head: eqx.nn.Linear

    def __init__(self, key: jax.Array) -> None:
        conv_key, head_key = jax.random.split(key)
        self.conv = eqx.nn.Conv2d(1, 8, 5, key=conv_key)
        self.head = eqx.nn.Linear(8 * 5 * 5, "scalar", key=head_key)

    def __call__(self, face: jax.Array) -> jax.Array:
        features = megjax.adaptive_max_pool2d(jax.nn.relu(self.conv(face - 0.5))[None], 5)
        return rotate(face, self.head(features.ravel()))


def train(steps: int = 300) -> list[float]:
    """Returns each step's mean squared difference from the upright faces."""
    faces = jnp.asarray(skimage.data.lfw_subset()[:100, None])
    model, optimizer = Straightener(jax.random.key(0)), optax.adam(3e-3)

    def loss(model: Straightener, turned: jax.Array) -> jax.Array:
        return jnp.square(jax.vmap(model)(turned) - faces)[..., 4:-4, 4:-4].mean()

    @eqx.filter_jit
    def step(model: Straightener, state: Any, key: jax.Array) -> Any:
        turned = jax.vmap(rotate)(
            faces, jax.random.uniform(key, (len(faces),), minval=-0.6, maxval=0.6)
        )
        value, gradients = eqx.filter_value_and_grad(loss)(model, turned)
        updates, state = optimizer.update(gradients, state)
        return eqx.apply_updates(model, updates), state, value

    state, losses = optimizer.init(eqx.filter(model, eqx.is_array)), []
    for key in jax.random.split(jax.random.key(1), steps):
        model, state, value = step(model, state, key)
        losses.append(float(value))
    return losses


if __name__ == "__main__":
    history = train()
    print(f"loss {history[0]:.4f} before, {history[-1]:.4f} after")
