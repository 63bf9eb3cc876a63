"""Splits a call across devices by the axis labels of its signature."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from megjax.core.problem import Signature, Spec

type MeshAxes = tuple[str, ...]


@dataclass(frozen=True)
class Placement:
    """The mesh axes that each label is split over.

    Attributes:
      manual: the mesh axes that the primitive splits over by itself, rather than leave to XLA.
    """

    mesh: Any
    signature: Signature
    splits: dict[str, MeshAxes]
    manual: MeshAxes

    def spec(self, shape: Sequence[int], labels: str) -> PartitionSpec:
        """An axis of size 1 is broadcast or summed along its label, so it is never split."""
        return PartitionSpec(
            *(
                None if size == 1 else self.splits.get(label)
                for size, label in zip(shape, labels, strict=True)
            )
        )

    def sharding(self, shape: Sequence[int], labels: str) -> NamedSharding:
        return NamedSharding(self.mesh, self.spec(shape, labels))

    def shards(self, arrays: Sequence[Any], axes: Sequence[str]) -> tuple[Spec, ...]:
        def shard(array: Any, labels: str) -> Spec:
            parts = [self.devices(_mesh_axes(entry)) for entry in self.spec(array.shape, labels)]
            shape = (size // count for size, count in zip(array.shape, parts, strict=True))
            return Spec(tuple(shape), array.dtype)

        return tuple(map(shard, arrays, axes))

    def devices(self, mesh_axes: MeshAxes) -> int:
        return math.prod(self.mesh.shape[name] for name in mesh_axes)

    def leaves_to_xla(self, device_count: int) -> bool:
        """Whether XLA will split the code, in a program for `device_count` devices."""
        if self.mesh.empty:
            return device_count > 1
        return self.devices(tuple(a for a in self.mesh.auto_axes if a not in self.manual)) > 1

    def align(self, operands: Sequence[Any]) -> list[jax.Array]:
        """Gives the operands their shardings, and one set of varying `shard_map` axes."""
        if self.mesh.explicit_axes:
            operands = [
                jax.reshard(operand, self.sharding(operand.shape, labels))
                for operand, labels in zip(operands, self.signature.operand_axes, strict=True)
            ]
        own = [jax.typeof(operand).mat.varying for operand in operands]
        varying = frozenset().union(*own)
        return [
            lax.pcast(operand, tuple(varying - axes), to="varying") if varying - axes else operand
            for operand, axes in zip(operands, own, strict=True)
        ]

    def per_device(self, function: Callable[..., Any], avals: Sequence[Any]) -> Callable[..., Any]:
        if not self.manual:
            return function
        in_specs = tuple(map(self.spec, (a.shape for a in avals), self.signature.operand_axes))
        shapes = (result.shape for result in self.signature.results)
        out_specs = list(map(self.spec, shapes, self.signature.result_axes))
        split = [name for names in self.splits.values() for name in names]

        def summed(result: jax.Array, spec: PartitionSpec) -> jax.Array:
            kept = [name for entry in spec for name in _mesh_axes(entry)]
            return lax.psum(result, tuple(name for name in split if name not in kept))

        return jax.shard_map(
            lambda *operands: list(map(summed, function(*operands), out_specs)),
            mesh=self.mesh,
            in_specs=in_specs,
            out_specs=out_specs,
            axis_names=set(self.manual),
            check_vma=False,
        )


def place(avals: Sequence[Any], signature: Signature, claimable: str = "") -> Placement:
    """Follows the operands' Explicit shardings; where they disagree, the first one wins.

    The first label in `claimable` whose size divides evenly is also split over the Auto axes.
    """
    meshes = [aval.sharding.mesh for aval in avals]
    mesh = next((mesh for mesh in meshes if not mesh.empty), meshes[0])
    splits: dict[str, MeshAxes] = {}
    for aval, labels in zip(avals, signature.operand_axes, strict=True):
        for entry, label in zip(aval.sharding.spec, labels, strict=False):
            names = _mesh_axes(entry)
            taken = any(name in used for used in splits.values() for name in names)
            if names and label != "." and label not in splits and not taken:
                splits[label] = names

    manual = tuple(mesh.explicit_axes)
    auto_devices = math.prod(mesh.shape[name] for name in mesh.auto_axes)
    sizes = dict(zip(signature.result_axes[0], signature.results[0].shape, strict=True))
    for label in claimable if auto_devices > 1 else "":
        if label not in splits and isinstance(sizes[label], int):
            size = max(
                sizes[label], *(a.shape[signature.result_axes[0].index(label)] for a in avals)
            )
            if size % auto_devices == 0:
                splits[label] = tuple(mesh.auto_axes)
                manual += splits[label]
                break
    return Placement(mesh, signature, splits, manual)


def _mesh_axes(entry: Any) -> MeshAxes:
    if entry is None:
        return ()
    return entry if isinstance(entry, tuple) else (entry,)
