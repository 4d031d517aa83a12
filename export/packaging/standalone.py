"""A directory for a program that does not use SiamEdge: two graphs, settings.json and test vectors."""

import json
import logging
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from siamedge.export.packaging.graphs import write_graph
from siamedge.export.packaging.vectors import write_test_vectors
from siamedge.runtime.bundle.manifest import VariantKey
from siamedge.runtime.bundle.reader import Bundle
from siamedge.runtime.decoders import Decoder
from siamedge.runtime.engines import BACKENDS
from siamedge.runtime.errors import InputError
from siamedge.runtime.files import publish_path
from siamedge.runtime.inference.network import list_sources
from siamedge.runtime.inference.probes import FLOAT_TOLERANCES
from siamedge.runtime.inference.selection import VariantSelector
from siamedge.runtime.options import RunOptions
from siamedge.runtime.registry import resolve_reference

log = logging.getLogger("siamedge")

SETTINGS_FILE, FORMAT_KEY, FORMAT = "settings.json", "package_format", 1


def write_standalone_package(bundle: Bundle, output: Path, options: RunOptions) -> VariantKey:
    """Write the variant that `options` select to `output`, after it has passed output validation, and return it."""
    _check_replaceable(output)
    selector = VariantSelector(bundle, options)
    with closing(selector.load_best_network()) as network, _stage_directory(output) as directory:
        key, engine = network.variant_key, network.engine
        assert key and engine
        if not selector.verdicts.has_passed(key):
            log.warning("%s has not passed its accuracy check. Run 'siamedge verify' before you deploy it.", key)
        write = resolve_reference(BACKENDS[key.backend].packager) or write_graph
        graph_files = {
            f"{source.entry.role}_graph": write(engine, source, directory)
            for source in list_sources(bundle, list(network.entries))
        }
        variant = bundle.find_quantized_variant(key)
        write_test_vectors(network, variant.tolerance if variant else FLOAT_TOLERANCES[key.precision], directory)
        settings = {FORMAT_KEY: FORMAT, "model": bundle.manifest.model.name, **key.model_dump()}
        settings |= {"engine_version": engine.version, "hardware": engine.hardware, **graph_files}
        settings |= describe_tracking(network.decoder) | {"files": sorted({SETTINGS_FILE, *_list_files(directory)})}
        (directory / SETTINGS_FILE).write_text(json.dumps(settings, indent=1) + "\n", encoding="utf-8")
    return key


def describe_tracking(decoder: Decoder) -> dict[str, Any]:
    """Return the settings that apply, with every default resolved, as scalars and lists of scalars."""
    tracking = decoder.settings
    settings = tracking.model_dump(mode="json", exclude=tracking.find_inapplicable_keys())
    if "anchors" in settings:
        settings["anchor_widths"], settings["anchor_heights"] = zip(*settings.pop("anchors"), strict=True)
    return settings | {
        "padding": tracking.padding or decoder.geometry.default_padding,
        "centers_on_pixels": tracking.centers_on_pixels,
        "score_map_size": decoder.score_map_size,
        "scale_factors": decoder.scale_factors,
    }


def _list_files(directory: Path) -> set[str]:
    return {path.relative_to(directory).as_posix() for path in directory.rglob("*") if not path.is_dir()}


def _check_replaceable(output: Path) -> None:
    """Raise InputError unless `output` is missing, or is a directory that holds only an earlier package's files."""
    if output.exists() and not output.is_dir():
        raise InputError(f"The output {output} is a file. Give a directory.")
    package_files = set()
    with suppress(OSError, ValueError, KeyError, TypeError):
        settings = json.loads((output / SETTINGS_FILE).read_bytes())
        package_files = set(settings["files"]) if FORMAT_KEY in settings else set()
    if other_files := _list_files(output) - package_files:
        raise InputError(
            f"The output {output} holds {min(other_files)}, which is not part of a package, so it will not be "
            "replaced. Choose a new directory."
        )


@contextmanager
def _stage_directory(output: Path) -> Iterator[Path]:
    """Yield an empty directory that replaces `output` if the block succeeds."""
    output = output.resolve()
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{output.name}.partial-", dir=output.parent) as work_directory:
        staged_directory = Path(work_directory, "new")
        staged_directory.mkdir()
        yield staged_directory
        _check_replaceable(output)  # Building an engine takes minutes, in which files can appear.
        publish_path(staged_directory, output, backup_path=Path(work_directory, "old"))
