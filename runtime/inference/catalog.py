"""The variants of a bundle that this device can run."""

from itertools import product
from typing import get_args

from siamedge.runtime.bundle.manifest import AdaptivePolicy, Backend, Precision, VariantKey
from siamedge.runtime.bundle.reader import Bundle
from siamedge.runtime.engines import BACKENDS, Engine, EngineOptions, is_installed, open_engine
from siamedge.runtime.errors import EngineError
from siamedge.runtime.inference.cache import Cache
from siamedge.runtime.options import RunOptions
from siamedge.runtime.system.hardware import ARM_INT8_HINT, is_arm


class VariantCatalog:
    """A bundle, the options for running it, and the engines that those options give."""

    def __init__(self, bundle: Bundle, options: RunOptions, *, retry_failed: bool = False) -> None:
        self.bundle, self.options, self.cache = bundle, options, Cache(options.cache_dir)
        self.backend_errors: dict[Backend, str] = {}
        """Why each installed backend that offers no variant was left out."""
        self._retry_failed = retry_failed
        self._engines: dict[tuple[Backend, int | None, int], Engine] = {}

    def create_engine(self, backend: Backend, threads: int | None = None, streams: int = 1) -> Engine:
        """Return an engine on the options' device. Equal arguments give the same engine."""
        if (key := (backend, threads, streams)) not in self._engines:
            device, build = self.options.device, self.options.build
            options = EngineOptions(device, threads, streams, self.cache, build, self._retry_failed)
            self._engines[key] = open_engine(backend, options)
        return self._engines[key]

    def list_available_variants(self) -> list[VariantKey]:
        """Return every variant that the options allow, the bundle holds and the device supports.

        Raises:
            EngineError: There is none. The message gives each backend's reason.
        """
        requested = self.options.backend
        backends = [name for name in BACKENDS if is_installed(name)] if requested == "auto" else [requested]
        if not backends:
            raise EngineError("No engine is installed. Install SiamEdge with its 'cpu' extra, or a JetPack one.")
        variant_keys = []
        for backend in backends:
            try:
                variant_keys += self._list_backend_variants(backend)
            except EngineError as error:
                self.backend_errors[backend] = str(error)
        if not variant_keys:
            raise EngineError(" ".join(self.backend_errors.values()))
        return variant_keys

    def find_adaptive_policy(self, variant_key: VariantKey) -> AdaptivePolicy | None:
        """Return the variant's own policy, or else any whose crop size it has a graph for."""
        sizes = {entry.crop_px for entry in self.bundle.list_graph_entries(variant_key) if entry.role == "search"}
        usable = (policy for policy in self.bundle.manifest.policies if policy.crop_px in sizes)
        return max(usable, key=lambda policy: policy.choice == variant_key, default=None)

    def _list_backend_variants(self, backend: Backend) -> list[VariantKey]:
        requested = self.options.precision
        if self.options.backend == backend:
            self.create_engine(backend)  # A missing engine is the more useful error, so it is raised first.
        compressed = self.options.compressed
        if compressed is None and requested != "auto":  # An explicit precision needs no verdict, so it stays exact.
            compressed = False
        keys = [
            VariantKey(backend=backend, precision=name, compressed=is_compressed)
            for name, is_compressed in product(get_args(Precision), (False, True))
            if requested in ("auto", name) and compressed in (None, is_compressed)
        ]
        stored = [key for key in keys if self.bundle.list_graph_entries(key)]
        if not stored and compressed:
            raise EngineError(
                f"{self.bundle.path} has no compressed {requested.replace('auto', 'variant')} for {backend}. "
                f"Give --compress and --target {backend} to 'siamedge calibrate'."
            )
        if not stored:
            raise EngineError(
                f"{self.bundle.path} has no {requested.replace('auto', 'graphs')} for {backend}. "
                f"Give --target {backend} to 'siamedge calibrate', or for float graphs to 'siamedge export'."
            )
        engine = self.create_engine(backend)
        if not (supported := [key for key in stored if key.precision in engine.precisions]):
            hint = ARM_INT8_HINT if requested == "int8" and is_arm() and engine.on_cpu else "Choose another precision."
            raise EngineError(f"{backend} has no {requested} on {engine.hardware}. {hint}")
        return supported
