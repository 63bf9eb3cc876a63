"""Classifies a photo with a pretrained ResNet-18 in Flax NNX, pooled by megjax."""

import jax
import numpy as np
import skimage
from flax import nnx
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import megjax

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
type Weights = dict[str, np.ndarray]


class ConvNorm(nnx.Module):
    def __init__(self, weights: Weights, conv: str, norm: str, stride: int = 1) -> None:
        kernel = weights[f"{conv}.weight"].transpose(2, 3, 1, 0)
        size, _, inputs, outputs = kernel.shape
        rngs = nnx.Rngs(0)
        self.conv = nnx.Conv(
            inputs, outputs, (size, size), stride, padding=size // 2, use_bias=False, rngs=rngs
        )
        self.norm = nnx.BatchNorm(outputs, use_running_average=True, rngs=rngs)
        self.conv.kernel[...] = kernel
        for ours, theirs in (
            ("scale", "weight"),
            ("bias", "bias"),
            ("mean", "running_mean"),
            ("var", "running_var"),
        ):
            getattr(self.norm, ours)[...] = weights[f"{norm}.{theirs}"]

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.norm(self.conv(x))


class Block(nnx.Module):
    def __init__(self, weights: Weights, name: str) -> None:
        halves = f"{name}.downsample.0.weight" in weights
        self.first = ConvNorm(weights, f"{name}.conv1", f"{name}.bn1", 2 if halves else 1)
        self.second = ConvNorm(weights, f"{name}.conv2", f"{name}.bn2")
        self.shortcut = (
            ConvNorm(weights, f"{name}.downsample.0", f"{name}.downsample.1", 2) if halves else None
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        return nnx.relu(
            self.second(nnx.relu(self.first(x))) + (self.shortcut(x) if self.shortcut else x)
        )


class ResNet18(nnx.Module):
    def __init__(self, weights: Weights) -> None:
        self.stem = ConvNorm(weights, "conv1", "bn1", stride=2)
        self.blocks = nnx.Sequential(
            *(Block(weights, f"layer{i}.{j}") for i in (1, 2, 3, 4) for j in (0, 1))
        )
        self.head = nnx.Linear(512, 1000, rngs=nnx.Rngs(0))
        self.head.kernel[...], self.head.bias[...] = weights["fc.weight"].T, weights["fc.bias"]

    def __call__(self, x: jax.Array) -> jax.Array:
        x = megjax.max_pool2d(nnx.relu(self.stem(x)), 3, stride=2, padding=1, layout="NHWC")
        x = megjax.adaptive_avg_pool2d(self.blocks(x), 1, layout="NHWC")
        return self.head(x[:, 0, 0])


def classify(photo: np.ndarray) -> tuple[int, float]:
    """The ImageNet class of a 224 x 224 uint8 photo, and its probability."""
    model = ResNet18(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    logits = nnx.jit(lambda model, x: model(x))(model, (photo[None] / 255 - MEAN) / STD)
    probabilities = nnx.softmax(logits[0])
    return int(probabilities.argmax()), float(probabilities.max())


if __name__ == "__main__":
    print("class {}, probability {:.4f}".format(*classify(skimage.data.chelsea()[38:262, 113:337])))
