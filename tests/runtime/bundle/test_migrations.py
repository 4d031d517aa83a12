import json

import pytest

from siamedge.runtime.bundle.manifest import MAX_INT8_TOLERANCE, AccuracyRecord
from siamedge.runtime.bundle.reader import read_manifest
from siamedge.runtime.bundle.stages import STAGE1_FEATURES, STAGE2_FEATURES, StageSettings
from siamedge.runtime.errors import BundleError
from siamedge.runtime.files import compute_digest

FORMAT1_STAGE1 = ("bias", "likeness", "score", "peak", "contrast", "jump")
FORMAT1_STAGE2 = (*FORMAT1_STAGE1[:-1], "level", "distance", "drift", "colour", "kinship", "age", "fresh")


def write_format1_manifest(bundle, directory, **fields):
    excluded = {"work_budgets": True, "stages": True, "model": {"untrained"}}
    content = read_manifest(bundle).model_dump(mode="json", exclude=excluded) | {"format": 1} | fields
    (directory / "manifest.json").write_text(json.dumps(content | {"checksum": compute_digest(content)}))


def create_format1_weights(stage2_names=FORMAT1_STAGE2):
    """Return weights that equal their feature's index."""
    stage1, stage2 = ({name: index for index, name in enumerate(names)} for names in (FORMAT1_STAGE1, stage2_names))
    return {"choice": None, "quick": stage1, "careful": stage2}


def test_format_1_manifest_is_migrated_and_its_tolerance_is_capped(toy, tmp_path):
    variant = {"target": "openvino", "answers": "probes.npz", "tolerance": 3.0, "float_layers": [], "sensitivity": []}
    write_format1_manifest(toy, tmp_path, variants=[variant])
    manifest = read_manifest(tmp_path)
    assert (manifest.format, manifest.model.untrained, manifest.work_budgets) == (2, False, ())
    assert manifest.stages == StageSettings()
    assert manifest.variants[0].tolerance == MAX_INT8_TOLERANCE
    assert manifest.graphs == read_manifest(toy).graphs


def test_format_1_confidence_weights_keep_their_features(toy, tmp_path):
    write_format1_manifest(toy, tmp_path, confidence=[create_format1_weights()])
    (weights,) = read_manifest(tmp_path).confidence
    assert [weights.stage1[name] for name in STAGE1_FEATURES] == list(range(6))
    assert [weights.stage2[name] for name in STAGE2_FEATURES] == list(range(12))


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ((*FORMAT1_STAGE2, "color"), "unknown confidence features: color"),
        (FORMAT1_STAGE2[:-1], "missing confidence features: was_confirmed"),
    ],
)
def test_unknown_or_missing_confidence_feature_is_an_error(names, message, toy, tmp_path):
    write_format1_manifest(toy, tmp_path, confidence=[create_format1_weights(names)])
    with pytest.raises(BundleError, match=message):
        read_manifest(tmp_path)


@pytest.mark.parametrize(
    ("budgets", "expected"),
    [([], 0.01), ([(0.03, False), (0.06, True)], 0.03), ([(0.03, False), (0.02, False)], 0.02)],
)
def test_max_drop_is_the_strictest_calibrated_budget(budgets, expected, toy):
    measurements = [AccuracyRecord.model_construct(max_drop=value, adaptive=adaptive) for value, adaptive in budgets]
    assert read_manifest(toy).model_copy(update={"measurements": measurements}).max_drop == expected


def test_stage_settings_of_removed_rules_are_replaced_by_the_defaults(toy, tmp_path):
    stages = {"redetection": {"report_threshold": 0.3, "hypothesis_margin": 2.0, "switch_log_odds": 60.0}}
    write_format1_manifest(toy, tmp_path, format=2, stages=stages)
    assert read_manifest(tmp_path).stages == StageSettings()
