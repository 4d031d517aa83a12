"""Changing a bundle's tracking settings in memory, without a new export."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from siamedge.runtime.bundle.manifest import PEAK_INDEX
from siamedge.runtime.bundle.reader import Bundle, open_bundle
from siamedge.runtime.bundle.settings import DecoderSettings
from siamedge.runtime.errors import InputError, summarize_error

REEXPORT_HINT = "Export the network again to change that."


class OverriddenBundle(Bundle):
    """The files of `stored`, with a manifest whose tracking settings are `tracking`."""

    def __init__(self, stored: Bundle, tracking: DecoderSettings) -> None:
        vars(self).update(vars(stored))
        self.stored, self.manifest = stored, stored.manifest.model_copy(update={"tracking": tracking})


def get_stored_bundle(bundle: Bundle) -> Bundle:
    """Return `bundle` with the settings in its directory, which are those that its variants were verified with."""
    return bundle.stored if isinstance(bundle, OverriddenBundle) else bundle


def list_overridable_keys(bundle: Bundle) -> list[str]:
    """Return the keys of the tracking settings that the graphs of `bundle` do not fix."""
    settings = bundle.manifest.tracking
    # A size penalty needs the box of every cell.
    peak_keys = ("penalty_k",) if PEAK_INDEX in bundle.get_fp32_graph_entry("search").outputs else ()
    return [key for key in type(settings).model_fields if key not in (*settings.graph_keys, *peak_keys)]


def override_settings(bundle: Bundle | str | Path, settings: Mapping[str, Any] | None) -> Bundle:
    """Return a bundle that tracks with `settings`. Neither `bundle` nor its directory is modified.

    Args:
        bundle: A bundle, or the path of its directory.
        settings: New values of tracking settings, such as `{"window_influence": 0.3}`.

    Raises:
        InputError: A key is unknown, is fixed by the graphs or has no effect, or a value is invalid.
    """
    bundle = open_bundle(bundle)
    if settings is None:
        return bundle
    if not isinstance(settings, Mapping):
        raise InputError(f"settings must map names to values, such as {{'size_rate': 0.3}}, but is {settings!r:.80}.")
    current, overridable_keys = bundle.manifest.tracking, list_overridable_keys(bundle)
    if unknown_keys := [str(key) for key in settings if key not in type(current).model_fields]:
        raise InputError(
            f"The {current.decoder} decoder has no setting {', '.join(unknown_keys)}. "
            f"These can be changed: {', '.join(overridable_keys)}."
        )
    values = current.model_dump()
    for key in settings:
        if key not in overridable_keys and settings[key] not in (values[key], current.model_dump(mode="json")[key]):
            raise InputError(
                f"The graphs fix {key}={values[key]!r}, so it cannot be {settings[key]!r}. {REEXPORT_HINT}"
            )
    try:
        tracking = type(current).model_validate(values | dict(settings))
    except ValidationError as error:
        raise InputError(f"A tracking setting is invalid: {summarize_error(error)}.") from error
    if (tracking.get_output_channels(), tracking.has_online_template) != (
        current.get_output_channels(),
        current.has_online_template,
    ):
        raise InputError(f"settings={dict(settings)} needs graphs with other inputs or outputs. {REEXPORT_HINT}")
    changed_keys = {key for key, value in tracking if value is not None and value != getattr(current, key)}
    if ineffective_keys := sorted(changed_keys & tracking.find_inapplicable_keys()):
        raise InputError(
            f"{', '.join(ineffective_keys)} would have no effect with this crop and the other settings. Remove it."
        )
    return bundle if tracking == current else OverriddenBundle(get_stored_bundle(bundle), tracking)
