"""A cache never changes a result, and never stops tracking."""

import errno
import os
import shutil
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
from helpers import ROOT, stack_boxes, track_frames

from siamedge.benchmarks.evaluate import evaluate
from siamedge.runtime import Bundle, Tracker
from siamedge.runtime.bundle.manifest import VariantKey
from siamedge.runtime.engines import EngineOptions, open_engine
from siamedge.runtime.errors import CacheError, InputError
from siamedge.runtime.inference import cache as cache_module
from siamedge.runtime.inference.cache import Cache, make_cache_key
from siamedge.runtime.inference.network import load_network
from siamedge.runtime.inference.selection import VariantSelector
from siamedge.runtime.options import RunOptions

INT8 = VariantKey(backend="openvino", precision="int8")


def fill_disk(monkeypatch):
    def raise_no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("siamedge.runtime.files.publish_path", raise_no_space)


def make_read_only(monkeypatch):
    """Permission bits do not stop root."""
    access = os.access
    monkeypatch.setattr(os, "access", lambda path, mode, **options: mode != os.W_OK and access(path, mode, **options))


def make_verdict(bundle, verdict, max_drop):
    return bundle.manifest.get_accuracy_record(INT8).model_copy(update={"verdict": verdict, "max_drop": max_drop})


def test_the_code_version_follows_the_source(tmp_path):
    for package in ("runtime", "benchmarks"):
        shutil.copytree(ROOT / package, tmp_path / "siamedge" / package)
    shutil.copy(ROOT / "__init__.py", tmp_path / "siamedge")
    script = "from siamedge.runtime.inference.cache import make_cache_key; print(make_cache_key('runs', 1))"
    keys = [subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path) for _ in range(2)]
    with (tmp_path / "siamedge" / "benchmarks" / "bench.py").open("a") as file:
        file.write("# changed\n")
    assert keys[0] == keys[1] != subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)


@pytest.mark.parametrize("changed", ["code", "device"])
def test_evaluate_does_not_resume_across_code_or_devices(changed, toy, scenes, tmp_path, monkeypatch):
    def count_resumed():
        options = RunOptions("onnxruntime", threads=1, cache_dir=tmp_path)
        return evaluate(toy, scenes / "unseen" / "scene20", options, resets=False).resumed

    assert [count_resumed(), count_resumed()] == [0, 1]
    if changed == "code":
        monkeypatch.setattr(cache_module, "compute_code_version", lambda: "another")
    else:
        monkeypatch.setattr("siamedge.runtime.engines.onnxruntime.get_cpu_name", lambda: "another CPU")
    assert count_resumed() == 0


def test_only_a_verdict_at_the_bundles_budget_steers_auto(calibrated, tmp_path):
    bundle = Bundle(calibrated)
    selector = VariantSelector(bundle, RunOptions(cache_dir=tmp_path))
    selector.verdicts.store_verdict(make_verdict(bundle, "regression", 1e-5))
    assert selector.verdicts.has_passed(INT8)
    selector.verdicts.store_verdict(make_verdict(bundle, "regression", bundle.manifest.max_drop))
    selector.verdicts.store_verdict(make_verdict(bundle, "pass", 0.9))
    assert not selector.verdicts.has_passed(INT8)


@pytest.mark.parametrize("break_cache", [fill_disk, make_read_only])
def test_an_unwritable_cache_tracks_and_reports_a_regression(break_cache, calibrated, scene, tmp_path, monkeypatch):
    expected = stack_boxes(track_frames(Tracker(calibrated, "openvino", "int8", threads=1), scene, scene.boxes[0]))
    break_cache(monkeypatch)
    with Tracker(calibrated, "openvino", "int8", threads=1, cache_dir=tmp_path) as tracker:
        np.testing.assert_array_equal(stack_boxes(track_frames(tracker, scene, scene.boxes[0])), expected)
    bundle = Bundle(calibrated)
    with pytest.raises(CacheError, match="auto may still"):
        VariantSelector(bundle, RunOptions(cache_dir=tmp_path)).verdicts.store_verdict(
            make_verdict(bundle, "regression", 0.01)
        )
    assert not list(tmp_path.iterdir())


def test_a_cache_directory_that_cannot_be_created_does_not_stop_tracking(toy, tmp_path):
    (tmp_path / "file").touch()
    Tracker(toy, "openvino", cache_dir=tmp_path / "file" / "cache").close()
    with pytest.raises(InputError, match="is a file"):
        Tracker(toy, cache_dir=tmp_path / "file")


def test_a_blob_that_openvino_rejects_is_replaced(toy, tmp_path):
    Tracker(toy, "openvino", threads=1, cache_dir=tmp_path).close()
    cache, keys = Cache(tmp_path), [path.name for path in tmp_path.glob("*.blob")]
    for key in keys:
        cache.write(key, b"from another driver" * 100)
    Tracker(toy, "openvino", threads=1, cache_dir=tmp_path).close()
    assert keys and not any(cache.read(key).startswith(b"from another") for key in keys)


def test_eviction_takes_the_least_recently_used_cheap_entries(tmp_path, monkeypatch):
    monkeypatch.setenv("SIAMEDGE_CACHE_MAX_MB", "1")
    cache, kinds = Cache(tmp_path), ["verdict", "plan", "blob", "blob", "runs"]
    keys = [make_cache_key(kind, index) for index, kind in enumerate(kinds)]
    (tmp_path / "notes.blob").write_bytes(bytes(2 << 20))
    for age, key in enumerate(keys):
        cache.write(key, bytes(200_000))
        os.utime(tmp_path / key, (age, age))
    cache.read(keys[2])
    cache.write(newest := make_cache_key("blob", "newest"), bytes(200_000))
    assert {path.name for path in tmp_path.iterdir()} == {*keys[:3], newest, "notes.blob"}


def test_a_wrong_bf16_template_graph_is_not_used(calibrated, tmp_path, monkeypatch, caplog):
    bundle, engine = Bundle(calibrated), open_engine("onnxruntime", EngineOptions(threads=1))
    load, is_damaged = engine.load, False

    def load_with_damage(path, entry, precision, identity):
        graph = load(path, entry, precision, identity)
        if precision == "bf16" and is_damaged:
            session = graph.create_session()
            session.run_crop = lambda index: None
            graph.create_session = lambda: session
        return graph

    monkeypatch.setattr(engine, "precisions", ("fp32", "bf16", "int8"))
    monkeypatch.setattr(engine, "load", load_with_damage)
    for is_damaged in (False, True):
        with closing(load_network(bundle, engine, VariantKey(backend="onnxruntime", precision="int8"))) as network:
            assert (network.encoder.embedding_graph is network.template) == is_damaged
    assert "bf16 template graph failed" in caplog.text
