"""Migration of stored manifests, baselines and references to the current format. Files are never rewritten."""

from typing import Any

from siamedge.runtime.bundle.manifest import MAX_INT8_TOLERANCE

Content = dict[str, Any]

FORMAT1_FEATURE_NAMES = {
    "likeness": "pattern_similarity",
    "score": "score_change",
    "peak": "peak_change",
    "contrast": "contrast_change",
    "jump": "displacement",
    "level": "score_level",
    "distance": "embedding_distance",
    "drift": "embedding_drift",
    "colour": "color_distance",
    "kinship": "color_margin",
    "age": "reference_age",
    "fresh": "was_confirmed",
}


def migrate_manifest(content: Content) -> Content:
    """Return the parsed `content` of a manifest in the current format.

    The fields that format 2 adds, including `stages`, get their defaults. Confidence features are renamed.
    Format 1's `calibrated_on` holds sampled hashes of image sequences,
    which cannot be converted without the images, so `Sequence.matches_fingerprints` accepts both kinds.

    Raises:
        AttributeError, KeyError, TypeError: `content` does not have the structure of its format.
    """
    if content["format"] != 1:
        # Early format 2 manifests hold the defaults of stages whose rules have since changed.
        is_outdated = "switch_log_odds" in content.get("stages", {}).get("redetection", {})
        return content | {"stages": {}} if is_outdated else content
    variants = [
        variant | {"tolerance": min(variant["tolerance"], MAX_INT8_TOLERANCE)} for variant in content["variants"]
    ]
    confidence = [_migrate_confidence_weights(weights) for weights in content["confidence"]]
    return content | {"format": 2, "variants": variants, "confidence": confidence}


def _migrate_confidence_weights(weights: Content) -> Content:
    """Rename the classifiers and their features. An unknown feature keeps its name, which validation then rejects."""
    migrated = {"choice": weights["choice"]}
    for old_key, new_key in (("quick", "stage1"), ("careful", "stage2")):
        migrated[new_key] = {FORMAT1_FEATURE_NAMES.get(name, name): weights[old_key][name] for name in weights[old_key]}
    return migrated


def migrate_saved_runs(content: Content) -> Content:
    """Return the parsed `content` of a baseline or a reference in the current format."""
    return content | {"format": 2, "hash_scheme": "sampled"} if content["format"] == 1 else content
