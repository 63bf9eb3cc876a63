"""Recovers a known warp of a photo by gradient descent, then crops and enlarges some details."""

import argparse
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import skimage
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from tqdm import tqdm

import megjax

LONGEST_SIDE = 384
# Each level's pooling factor, step size and number of steps. Coarse levels find large motions.
LEVELS = ((16, 1e-2, 150), (8, 3e-3, 100), (4, 1e-3, 100), (1, 3e-4, 100))
TRUE_WARP = np.float32([[-0.06, -0.13, 0.05], [0.12, -0.04, -0.07]])
# x1, y1, x2, y2, as parts of the photo's width and height.
DETAILS = np.float32([[0.3, 0.1, 0.58, 0.38], [0.22, 0.62, 0.5, 0.9], [0.68, 0.2, 0.96, 0.48]])


def load_photo(path: str | None) -> jax.Array:
    """`(1, H, W, 3)`, from 0 to 1."""
    pixels = skimage.io.imread(path) if path else skimage.data.astronaut()
    pixels = np.atleast_3d(skimage.util.img_as_float32(pixels))
    pixels = pixels[..., :3] if pixels.shape[-1] >= 3 else pixels[..., [0, 0, 0]]
    size = [max(round(n * LONGEST_SIDE / max(pixels.shape[:2])), 32) for n in pixels.shape[:2]]
    return megjax.adaptive_avg_pool2d(pixels[None], size, layout="NHWC")


def positions(warp: Any, height: int, width: int) -> jax.Array:
    """The map of an affine warp, given as its difference from the identity about the centre."""
    pixels = jnp.stack(jnp.meshgrid(jnp.arange(width), jnp.arange(height)), -1)
    radius = max(height, width) / 2
    x, y = jnp.unstack(
        (pixels - jnp.array([width - 1, height - 1]) / 2)[..., None] / radius, axis=2
    )
    return (pixels + radius * (warp[:, 0] * x + warp[:, 1] * y + warp[:, 2]))[None]


@jax.jit
def apply_warp(photo: jax.Array, warp: Any) -> jax.Array:
    return megjax.remap(photo, positions(warp, *photo.shape[1:3]), border="reflect", layout="NHWC")


def descent_step(factor: int, optimizer: optax.GradientTransformation) -> Callable[..., Any]:
    def loss(warp: jax.Array, photo: jax.Array, target: jax.Array) -> jax.Array:
        difference = megjax.avg_pool2d(apply_warp(photo, warp) - target, factor, layout="NHWC")
        return jnp.square(difference).mean()

    @jax.jit
    def step(warp: jax.Array, state: Any, photo: jax.Array, target: jax.Array) -> Any:
        updates, state = optimizer.update(jax.grad(loss)(warp, photo, target), state)
        return optax.apply_updates(warp, updates), state

    return step


def recover_warp(photo: jax.Array, target: jax.Array) -> jax.Array:
    warp = jnp.zeros((2, 3))
    with tqdm(total=sum(steps for *_, steps in LEVELS), desc="aligning") as progress:
        for factor, rate, steps in LEVELS:
            optimizer = optax.adam(optax.cosine_decay_schedule(rate, steps))
            step, state = descent_step(factor, optimizer), optimizer.init(warp)
            for _ in range(steps):
                warp, state = jax.block_until_ready(step(warp, state, photo, target))
                progress.update()
    return warp


@jax.jit
def enlarged_details(image: jax.Array, rois: jax.Array) -> jax.Array:
    crops = megjax.roi_pool(image, rois, 32, mode="average", layout="NHWC")
    return megjax.repeat(crops, times=(1, 4, 4, 1))


def draw(path: str, images: dict[str, Any], rois: np.ndarray) -> None:
    figure = Figure(figsize=(11, 7.6), layout="constrained")
    for axes, (title, image) in zip(figure.subplots(2, 3).flat, images.items(), strict=True):
        axes.imshow(np.clip(image, 0, 1))
        axes.set_title(title)
        axes.set_axis_off()
    for _, x1, y1, x2, y2 in rois:
        figure.axes[2].add_patch(Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, color="yellow"))
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "photo", nargs="?", help="an image file; by default, scikit-image's astronaut"
    )
    parser.add_argument("--out", default="alignment.png", help="the picture to write")
    arguments = parser.parse_args()
    try:
        photo = load_photo(arguments.photo)
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {arguments.photo} as an image: {error}")

    height, width = photo.shape[1:3]
    target = apply_warp(photo, TRUE_WARP)
    warp = recover_warp(photo, target)
    for when, guess in (("before", 0 * warp), ("after", warp)):
        miss = positions(guess, height, width) - positions(TRUE_WARP, height, width)
        print(f"error {when}: {jnp.linalg.norm(miss, axis=-1).mean():.4f} pixels")

    recovered = apply_warp(photo, warp)
    rois = np.c_[np.zeros(len(DETAILS)), DETAILS * [width, height, width, height]]
    details = enlarged_details(recovered, rois)
    footprint = jax.grad(lambda image: jnp.square(enlarged_details(image, rois)).sum())(recovered)
    images = {
        "photo": photo[0],
        "target: a known warp": target[0],
        "recovered by gradient descent": recovered[0],
        "difference before (left) and after": jnp.hstack(
            [abs(photo - target)[0, :, : width // 2], abs(recovered - target)[0, :, width // 2 :]]
        ),
        "roi_pool, then repeat": jnp.hstack(details),
        "their gradient, back on the image": footprint[0] / jnp.percentile(footprint, 99.5),
    }
    draw(arguments.out, images, rois)
    print(f"wrote {arguments.out}")


if __name__ == "__main__":
    main()
