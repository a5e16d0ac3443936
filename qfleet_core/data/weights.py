"""A network's weights, as they are sent to actors and stored."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from qfleet_core.utils.serialization import Arrays, decode_json, encode_json


class ManifestEntry(NamedTuple):
    """The name and shape of one parameter or buffer."""

    name: str
    shape: tuple[int, ...]


# The tensors in a flat weight vector, in order.
type Manifest = tuple[ManifestEntry, ...]


def manifest_to_json(manifest: Manifest) -> list[dict[str, Any]]:
    """Return the stored form of `manifest`."""
    return [{"name": entry.name, "shape": list(entry.shape)} for entry in manifest]


def manifest_from_json(stored: list[dict[str, Any]]) -> Manifest:
    """Return the manifest that `manifest_to_json` stored."""
    return tuple(ManifestEntry(entry["name"], tuple(entry["shape"])) for entry in stored)


@dataclass(frozen=True)
class Weights:
    """All parameters and buffers of a network.

    Attributes:
        version: The learner's update count.
        values: The tensors, flattened and concatenated into one float32 vector.
        manifest: The tensors in `values`. It is empty for weights that qfleet 0.2 stored.
    """

    version: int
    values: np.ndarray
    manifest: Manifest = ()

    def to_arrays(self) -> Arrays:
        """Return the stored form, as in `best.npz` and `latest.npz`."""
        return {
            "version": np.array(self.version),
            "values": self.values,
            "manifest": encode_json(manifest_to_json(self.manifest)),
        }

    @staticmethod
    def from_arrays(arrays: Arrays) -> Weights:
        """Return the weights that `to_arrays` stored."""
        return Weights(int(arrays["version"]), arrays["values"], read_manifest(arrays))


def read_manifest(arrays: Arrays) -> Manifest:
    """Return the manifest in the `manifest` entry of `arrays`, or an empty one without it."""
    return manifest_from_json(decode_json(arrays["manifest"])) if "manifest" in arrays else ()
