"""Writing a bundle's files. Identical tensors are stored once, and shared between graphs."""

import hashlib
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from siamedge.export.graph.counts import count_operations
from siamedge.export.graph.queries import get_static_shape
from siamedge.runtime.bundle.manifest import MANIFEST, PROBES, TEMPLATE_CROP, FileEntry, GraphEntry, Manifest
from siamedge.runtime.bundle.reader import Bundle, serialize_manifest
from siamedge.runtime.files import hash_file, write_atomically, write_text

# Smaller tensors stay in the graph, where shape inference can read them.
MIN_SHARED_BYTES = 1024
ALIGNMENT = 64


def load_graph(bundle: Bundle, entry: GraphEntry) -> ir.Model:
    """Return the ONNX graph `entry` of `bundle`, with its weights in memory."""
    return ir.from_proto(onnx.load(bundle.get_graph_path(entry)))


def create_graph_entry(model: ir.Model, file: str, weights: Iterable[str] = (), **fields: Any) -> GraphEntry:
    """Return the manifest entry of `model`, saved as `file`. `fields` override the derived fields."""
    role = "template" if model.graph.inputs[0].name == TEMPLATE_CROP else "search"
    inputs, outputs = (
        {str(v.name): get_static_shape(v) for v in values} for values in (model.graph.inputs, model.graph.outputs)
    )
    crop_px = get_static_shape(model.graph.inputs[0])[1]
    dtypes = {str(v.name): v.dtype.numpy().name for v in (*model.graph.inputs, *model.graph.outputs) if v.dtype}
    fields = {"role": role, "counts": count_operations(model), "dtypes": dtypes} | fields
    return GraphEntry(crop_px=crop_px, file=file, weights=tuple(weights), inputs=inputs, outputs=outputs, **fields)


class BundleWriter:
    """Writes a bundle into the existing `directory`, starting from a copy of the files of `base` if given."""

    def __init__(self, directory: Path, base: Bundle | None = None) -> None:
        self.directory = directory
        self._tensor_locations: dict[bytes, tuple[str, int]] = {}
        self._file_entries: dict[tuple[str, int, int, int], FileEntry] = {}
        self._unindexed_graphs = base.list_graph_entries() if base else []
        if base:
            for name in base.manifest.files:
                # ONNX rejects external data files that are hard links.
                shutil.copyfile(base.get_verified_path(name), directory / name)
            self.manifest = base.manifest

    def add_graph(self, model: ir.Model, file: str, weights_file: str, **fields: Any) -> GraphEntry:
        """Save `model` as `file`, append its new tensors to `weights_file`, and return its entry with `fields` set."""
        while self._unindexed_graphs:
            for value in ir.load(self.directory / self._unindexed_graphs.pop().file).graph.initializers.values():
                if isinstance(tensor := value.const_value, ir.ExternalTensor):
                    self._tensor_locations[hashlib.sha256(tensor.tobytes()).digest()] = (
                        str(tensor.location),
                        tensor.offset or 0,
                    )
                    tensor.release()
        proto, weights_files = ir.to_proto(model), set()
        for initializer in proto.graph.initializer:
            data = onnx.numpy_helper.to_array(initializer).tobytes()
            if len(data) < MIN_SHARED_BYTES:
                continue
            location, offset = self._store_tensor(data, weights_file)
            dtype, dims = ir.DataType(initializer.data_type), ir.Shape(initializer.dims)
            stored = ir.ExternalTensor(location, offset, len(data), dtype, shape=dims, name=initializer.name)
            initializer.CopyFrom(ir.serde.serialize_tensor(stored))
            weights_files.add(location)
        with write_atomically(self.directory / file) as path:
            path.write_bytes(proto.SerializeToString())
        return create_graph_entry(model, file, sorted(weights_files), **fields)

    def _store_tensor(self, data: bytes, weights_file: str) -> tuple[str, int]:
        key = hashlib.sha256(data).digest()
        if key not in self._tensor_locations:
            with (self.directory / weights_file).open("ab") as file:
                file.write(bytes(-file.tell() % ALIGNMENT))
                self._tensor_locations[key] = (weights_file, file.tell())
                file.write(data)
        return self._tensor_locations[key]

    def add_arrays(self, file: str, arrays: dict[str, Any]) -> None:
        """Save `arrays` as the compressed NumPy archive `file`."""
        with write_atomically(self.directory / file) as path:
            np.savez_compressed(path, **arrays)

    def update(self, **changes: Any) -> Bundle:
        """Write the manifest with `changes` applied, delete the files that it does not list, and return the bundle."""
        fields = (dict(self.manifest) if hasattr(self, "manifest") else {}) | changes
        names = {PROBES, *(variant.answers for variant in fields.get("variants", ()))}
        names |= {name for graph in fields["graphs"] for name in (graph.file, *graph.weights)}
        self.manifest = Manifest(**fields | {"files": {name: self._get_file_entry(name) for name in sorted(names)}})
        for file in self.directory.iterdir():
            if file.name not in names:
                file.unlink()
        self._tensor_locations = {
            key: location for key, location in self._tensor_locations.items() if location[0] in names
        }
        write_text(self.directory / MANIFEST, serialize_manifest(self.manifest))
        return Bundle(self.directory)

    def _get_file_entry(self, name: str) -> FileEntry:
        file_stat = (self.directory / name).stat()
        key = (name, file_stat.st_ino, file_stat.st_size, file_stat.st_mtime_ns)
        if key not in self._file_entries:
            self._file_entries[key] = FileEntry(sha256=hash_file(self.directory / name), bytes=file_stat.st_size)
        return self._file_entries[key]
