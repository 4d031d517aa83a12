"""Exporting a network to a bundle of ONNX graphs. The entry point is `siamedge.export.exporter.export`."""

import siamedge.runtime  # noqa: F401 (disables telemetry)
