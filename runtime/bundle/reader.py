"""Reading a bundle, with integrity checks."""

import hashlib
import json
from pathlib import Path

import numpy as np
from pydantic import ValidationError

from siamedge.runtime.bundle.manifest import (
    FORMAT,
    MANIFEST,
    PORTABLE,
    GraphEntry,
    Manifest,
    QuantizedVariant,
    VariantKey,
)
from siamedge.runtime.bundle.migrations import migrate_manifest
from siamedge.runtime.engines import BACKENDS
from siamedge.runtime.errors import BundleError, summarize_error
from siamedge.runtime.files import compute_digest, hash_file

MAX_MANIFEST_BYTES = 8 << 20
RECOPY_HINT = "Copy the whole bundle again, or export it again."


class Bundle:
    """A bundle directory. File sizes are checked on opening, and a file's hash before its first use.

    Args:
        path: The directory.

    Raises:
        BundleError: It is not a bundle, is incomplete or edited, or has a newer format.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.manifest = read_manifest(self.path)
        self._hashed: set[str] = set()
        for name, entry in self.manifest.files.items():
            file = self.path / name
            if not file.is_file():
                raise BundleError(f"{file} is missing. {RECOPY_HINT}")
            if file.stat().st_size != entry.bytes and not self._matches_with_lf(name):
                raise BundleError(
                    f"{file} has {file.stat().st_size} bytes, but was written with {entry.bytes}. {RECOPY_HINT} "
                    "If it came from Git, run 'git lfs pull' for LFS files, or clone it again with "
                    "'git clone -c core.autocrlf=false', since line-end conversion corrupts ONNX files."
                )

    def get_verified_path(self, name: str) -> Path:
        if name not in self._hashed:
            if hash_file(self.path / name) != self.manifest.files[name].sha256 and not self._matches_with_lf(name):
                raise BundleError(f"{self.path / name} has changed since it was written. {RECOPY_HINT}")
            self._hashed.add(name)
        return self.path / name

    def _matches_with_lf(self, name: str) -> bool:
        """Return whether `name` is an XML graph that only Git's conversion to CRLF line ends has changed."""
        file, entry = self.path / name, self.manifest.files[name]
        if file.suffix != ".xml" or file.stat().st_size > 2 * entry.bytes:
            return False
        return hashlib.sha256(file.read_bytes().replace(b"\r\n", b"\n")).hexdigest() == entry.sha256

    def get_graph_path(self, graph: GraphEntry) -> Path:
        for name in graph.weights:
            self.get_verified_path(name)
        return self.get_verified_path(graph.file)

    def load_arrays(self, name: str) -> dict[str, np.ndarray]:
        with np.load(self.get_verified_path(name), allow_pickle=False) as archive:
            return dict(archive)

    def list_graph_entries(self, variant_key: VariantKey | None = None) -> list[GraphEntry]:
        """Return the graphs that a variant runs, or the portable FP32 ones. Empty if the bundle lacks the variant."""

        def select_entries(target: str, precision: str, compressed: bool = False) -> list[GraphEntry]:
            key = (target, precision, compressed)
            return [graph for graph in self.manifest.graphs if (graph.target, graph.precision, graph.compressed) == key]

        if variant_key is None:
            return select_entries(PORTABLE, "fp32")
        backend, precision, compressed = variant_key.backend, variant_key.precision, variant_key.compressed
        float_target = backend if BACKENDS.get_required(backend).lowering else PORTABLE
        if float_target == PORTABLE and precision != "int8" and not compressed:
            return select_entries(PORTABLE, "fp32")
        entries = [graph for graph in select_entries(backend, precision, compressed) if graph.role != "embedding"]
        if entries and (precision != "fp32" or compressed):  # The template graph runs once, so it stays in FP32.
            entries += [graph for graph in select_entries(float_target, "fp32") if graph.role == "template"]
            embedding_key = (backend, "fp32" if compressed else precision, compressed)
            entries += [graph for graph in select_entries(*embedding_key) if graph.role == "embedding"]
        return entries

    def get_fp32_graph_entry(self, role: str, crop_px: int | None = None) -> GraphEntry:
        """Return the portable FP32 graph for `role` ("template" or "search"), by default the largest."""
        entries = (entry for entry in self.list_graph_entries() if entry.role == role)
        return max((entry for entry in entries if crop_px in (None, entry.crop_px)), key=lambda entry: entry.crop_px)

    def find_quantized_variant(self, variant_key: VariantKey) -> QuantizedVariant | None:
        return next((variant for variant in self.manifest.variants if variant.key == variant_key), None)

    def hash_graphs(self, *graphs: GraphEntry) -> str:
        """Return a hash of these graphs' files and FP32 pins, independent of the bundle's path."""
        files = self.manifest.files
        return compute_digest([[files[name].sha256 for name in (g.file, *g.weights)] + [g.fp32_layers] for g in graphs])

    def hash_tracker(self, variant_key: VariantKey | None = None) -> str:
        """Return a hash of the graphs and settings of a variant, by default of the FP32 tracker."""
        return compute_digest(
            self.hash_graphs(*self.list_graph_entries(variant_key)),
            self.manifest.tracking.dump_for_hashing(),
            str(variant_key),
        )


def open_bundle(bundle: "Bundle | str | Path") -> Bundle:
    return bundle if isinstance(bundle, Bundle) else Bundle(bundle)


def validate_bundle(bundle: "Bundle | str | Path") -> Manifest:
    """Check every file's hash and return the manifest. Raises BundleError on a mismatch."""
    bundle = open_bundle(bundle)
    for name in bundle.manifest.files:
        bundle.get_verified_path(name)
    return bundle.manifest


def serialize_manifest(manifest: Manifest) -> str:
    """Return manifest.json, with a checksum of its values that spacing and line ends do not affect."""
    content = manifest.model_dump(mode="json")
    return json.dumps(content | {"checksum": compute_digest(content)}, indent=1) + "\n"


def read_manifest(directory: Path) -> Manifest:
    path = directory / MANIFEST
    if not path.is_file():
        reason = (
            f"it has no {MANIFEST}"
            if directory.is_dir()
            else "it is a file"
            if directory.exists()
            else "it does not exist"
        )
        raise BundleError(f"{directory} is not a bundle: {reason}. Give a directory that 'siamedge export' wrote.")
    if path.stat().st_size > MAX_MANIFEST_BYTES:
        raise BundleError(f"{path} is over the limit of {MAX_MANIFEST_BYTES >> 20} MiB. {RECOPY_HINT}")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise BundleError(f"{path} is not valid JSON ({summarize_error(error)}). {RECOPY_HINT}") from error
    version = content.get("format") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise BundleError(f"{path} is not a SiamEdge manifest. Give a directory that 'siamedge export' wrote.")
    if version > FORMAT:
        raise BundleError(
            f"{directory} has bundle format {version}, and this release reads {FORMAT}. Upgrade SiamEdge."
        )
    if content.pop("checksum", None) != compute_digest(content):
        raise BundleError(f"{path} has been edited. Restore it, or export again with --set to change a setting.")
    try:
        return Manifest.model_validate(migrate_manifest(content))
    except (ValidationError, AttributeError, KeyError, TypeError) as error:
        raise BundleError(f"{path} is not valid ({summarize_error(error)}). {RECOPY_HINT}") from error
