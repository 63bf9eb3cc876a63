"""The notebooks' one drawing helper."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np


def show(images: dict[str, Any], size: float = 2.6, **options: Any) -> None:
    """Draws a row of titled images. `options` go to `imshow`."""
    _, row = plt.subplots(1, len(images), figsize=(size * len(images), size), layout="constrained")
    for axes, (title, image) in zip(row, images.items(), strict=True):
        axes.imshow(np.clip(image, 0, 1) if image.shape[-1] == 3 else image.squeeze(), **options)
        axes.set_title(title)
        axes.set_axis_off()
