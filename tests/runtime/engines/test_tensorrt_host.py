"""The host side of the TensorRT backend, against the test doubles. It is no evidence about TensorRT or a GPU."""

import dataclasses
import gc
import importlib
import json
import logging
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import ROOT, compute_relative_error, stack_boxes, track_frames

from siamedge.runtime import Bundle, MultiTracker, Tracker
from siamedge.runtime.boxes import compute_iou
from siamedge.runtime.bundle.manifest import PROBES, VariantKey
from siamedge.runtime.engines import tensorrt as backend
from siamedge.runtime.engines.tensorrt import builder
from siamedge.runtime.engines.tensorrt.self_test import read_test_graphs, run_self_test
from siamedge.runtime.errors import EngineError, NotBuiltError
from siamedge.runtime.inference import selection
from siamedge.runtime.inference.cache import Cache
from siamedge.runtime.inference.selection import VariantSelector
from siamedge.runtime.options import RunOptions

SWAPPED_MODULES = ("cuda", "tensorrt", *(f"{backend.__name__}.{name}" for name in ("cuda", "engine")))
INT8 = VariantKey(backend="tensorrt", precision="int8")


def list_swapped_modules():
    return [name for name in sys.modules if any(f"{name}.".startswith(f"{root}.") for root in SWAPPED_MODULES)]


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """Install the doubles with an empty cache. At the end, every resource must have been freed in order."""
    for name in list_swapped_modules():
        monkeypatch.delitem(sys.modules, name)
    for name in ("cuda", "engine"):
        monkeypatch.delattr(backend, name, raising=False)
    monkeypatch.syspath_prepend(ROOT / "tests" / "doubles")
    journal = tmp_path / "builds.txt"
    journal.touch()
    monkeypatch.setenv("FAKE_TENSORRT_BUILDS", str(journal))
    monkeypatch.setenv("SIAMEDGE_CACHE_DIR", str(tmp_path / "cache"))
    driver = importlib.import_module("cuda.bindings.driver")
    yield SimpleNamespace(
        driver=driver,
        set_faults=lambda faults: monkeypatch.setenv("FAKE_TENSORRT_FAULTS", json.dumps(faults)),
        list_builds=lambda: journal.read_text().splitlines(),
    )
    for name in list_swapped_modules():
        del sys.modules[name]
    for name in ("cuda", "engine"):
        vars(backend).pop(name, None)
    gc.collect()
    assert (driver.resources, driver.context_references, driver.violations) == ({}, [], [])


@pytest.fixture
def verified(gpu, calibrated):
    """The bundle, with a stored pass for INT8 on this device."""
    bundle = Bundle(calibrated)
    measurement = bundle.manifest.get_accuracy_record(INT8).model_copy(update={"simulated": False, "verdict": "pass"})
    VariantSelector(bundle, RunOptions()).verdicts.store_verdict(measurement)
    return bundle


def test_tracking_matches_the_cpu_with_one_launch_for_each_frame(gpu, calibrated, scene):
    with Tracker(calibrated, "onnxruntime", "fp32") as tracker:
        expected = stack_boxes(track_frames(tracker, scene, scene.boxes[0]))
    with Tracker(calibrated) as tracker:
        assert (tracker.backend, tracker.precision) == ("tensorrt", "fp16")
        with ThreadPoolExecutor(1) as pool:  # A new thread has no current context.
            assert (
                compute_iou(
                    stack_boxes(pool.submit(track_frames, tracker, scene, scene.boxes[0]).result()), expected
                ).min()
                > 0.99
            )
        tracker.init(scene.render_frame(0), scene.boxes[0])
        gpu.driver.calls.clear()
        tracker.update(scene.render_frame(0))
        assert gpu.driver.calls == ["launch", "synchronize"]
    assert gpu.driver.resources == {}

    bundle = Bundle(calibrated)
    probes = bundle.load_arrays(PROBES)
    network = VariantSelector(
        bundle, RunOptions("tensorrt", build=False)
    ).load_best_network()  # Left to the garbage collector.
    sessions = [network.search.create_session(2) for _ in range(2)]
    for session, template in zip(sessions, probes["template"], strict=True):
        session.bind_template_features(network.encode_template(template))
        session.crops[:] = probes["search"]
    for index, session in enumerate(sessions):
        assert compute_relative_error(session.run()["response"][index], probes["255/response"][index]) < 1e-3
        assert len(session.run(1)["response"]) == 1


def test_targets_are_all_launched_before_the_first_is_awaited(gpu, calibrated, scene):
    boxes = [np.add(scene.boxes[0], (offset, 0, 0, 0)) for offset in (-4, 0, 4)]
    results = {}
    for backend_name, precision in (("onnxruntime", "fp32"), ("tensorrt", "fp16")):
        with MultiTracker(calibrated, backend=backend_name, precision=precision, confidence=False) as tracker:
            for box in boxes:
                tracker.add(scene.render_frame(0), box)
            gpu.driver.calls.clear()
            results[backend_name] = stack_boxes(tracker.update(scene.render_frame(1)).values())
            calls = list(gpu.driver.calls)
    assert calls == ["launch"] * 3 + ["synchronize"] * 3
    np.testing.assert_allclose(results["tensorrt"], results["onnxruntime"], atol=0.5)


def test_crops_of_one_run_are_on_separate_streams(gpu, calibrated):
    with (
        Tracker(calibrated, "tensorrt", "fp16") as tracker,
        closing(tracker.network.search.create_session(3)) as session,
    ):
        gpu.driver.execution_streams.clear()
        session.run_directly(3)
        assert len(set(gpu.driver.execution_streams)) == 3
        session.start_run()  # Closing must wait for this run.


def test_engines_build_in_parallel_and_merge_their_timing_caches(gpu, verified, monkeypatch):
    monkeypatch.setattr("siamedge.runtime.engines.tensorrt.engine.get_cpu_count", lambda: 4)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=64 << 30))
    monkeypatch.setenv("FAKE_TENSORRT_BARRIER", "3")
    assert {timing.choice.precision for timing in selection.build_engines(verified)} == {"fp16", "int8"}
    (tactics,) = Cache().directory.glob("*.tactics")
    assert Cache().read(tactics.name).decode().splitlines() == sorted(gpu.list_builds())
    assert len(gpu.list_builds()) == 3
    monkeypatch.setenv("FAKE_CUDA_FREE_BYTES", str(3 << 30))
    assert VariantSelector(verified, RunOptions()).create_engine("tensorrt").count_parallel_builds(50_000_000) == 1


@pytest.mark.slow
def test_auto_falls_back_through_the_precisions_and_builds_each_once(gpu, verified, caplog):
    gpu.set_faults({" int8": "crash", " fp16": "wrong"})
    for _ in range(2):
        with Tracker(verified) as tracker:
            assert (tracker.backend, tracker.precision) == ("tensorrt", "fp32")
        assert "ended with status 139" in caplog.text and "Output validation failed for tensorrt-fp16" in caplog.text
        assert len(gpu.list_builds()) == 4
        caplog.clear()
    for precision, reason in (("int8", "--retry-failed"), ("fp16", "Output validation failed")):
        with pytest.raises(EngineError, match=reason):
            Tracker(verified, "tensorrt", precision)
    gpu.set_faults({})
    assert selection.build_engines(verified, retry_failed=True)[0].choice == INT8


def test_auto_leaves_the_gpu_last_with_the_reason(gpu, calibrated, caplog):
    gpu.set_faults({"search": "error"})
    with Tracker(calibrated) as tracker:
        assert tracker.backend != "tensorrt"
    assert [build.split()[1] for build in gpu.list_builds() if "search" in build] == ["fp16", "fp32"]
    message = caplog.records[-1].getMessage()
    assert caplog.records[-1].levelno == logging.WARNING and "on the CPU" in message and "No tactic" in message
    assert b"No tactic" in Cache().read(message.rpartition("/")[2].rstrip("."))
    with pytest.raises(EngineError, match="No tactic"):
        Tracker(calibrated, "tensorrt")


def test_auto_explains_an_unusable_gpu(gpu, calibrated, monkeypatch, caplog):
    monkeypatch.setenv("FAKE_CUDA_NO_DEVICE", "1")
    Tracker(calibrated).close()
    assert "on the CPU" in caplog.text and "CUDA_ERROR_NO_DEVICE" in caplog.text


def test_tensorrt_10_falls_back_to_the_typed_graph(gpu, calibrated, monkeypatch, caplog):
    monkeypatch.setenv("FAKE_TENSORRT_VERSION", "10.3.0")
    gpu.set_faults({"fp16.onnx": "error"})
    with Tracker(calibrated, "tensorrt", "fp16") as tracker:
        assert tracker.network.entries[1].typed
    assert "No tactic" in caplog.text and "Falling back to the typed graph" in caplog.text


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        ("8.6.2", [(False, False), (False, True)]),
        ("10.16.0", [(False, False), (False, True), (True, False), (True, True)]),
        ("11.4.1", [(True, False), (True, True)]),
    ],
)
def test_forms_are_ordered_gathers_before_typed(version, expected):
    forms = builder.list_forms(SimpleNamespace(__version__=version), read_test_graphs()["sampling"])
    assert [(form[0].typed, form[0].gathers) for form in forms.values()] == expected


def test_out_of_memory_is_not_cached_and_a_rejected_plan_is_rebuilt(gpu, calibrated):
    options = RunOptions("tensorrt", "fp16")
    with pytest.raises(NotBuiltError):
        Tracker(calibrated, "tensorrt", build=False)
    gpu.set_faults({"search": "oom"})
    with pytest.raises(EngineError, match="OutOfMemory"):
        VariantSelector(Bundle(calibrated), options).load_best_network()
    gpu.set_faults({})
    (template_plan,) = Cache().directory.glob("*.plan")
    Cache().write(template_plan.name, b"from another library")
    VariantSelector(Bundle(calibrated), options).load_best_network().close()
    VariantSelector(Bundle(calibrated), dataclasses.replace(options, build=False)).load_best_network().close()
    assert len(gpu.list_builds()) == 4


def test_the_optimization_level_is_part_of_the_key(gpu, calibrated, monkeypatch):
    Tracker(calibrated, "tensorrt").close()
    monkeypatch.setenv("SIAMEDGE_TENSORRT_LEVEL", "5")
    with pytest.raises(NotBuiltError):
        Tracker(calibrated, "tensorrt", build=False)


def test_an_unwritable_cache_builds_each_engine_once(gpu, verified, monkeypatch):
    monkeypatch.setattr(Cache, "write", lambda *_: False)
    Tracker(verified).close()
    assert len(gpu.list_builds()) == 3


def test_the_self_test_names_the_operators_that_fail(gpu):
    gpu.set_faults({"gathers": "wrong", " int8": "error"})
    errors = {result.name: result.error for result in run_self_test()}
    assert {name for name, error in errors.items() if error} == {"GridSample as gathers", "INT8 Conv"}
    assert "No tactic" in errors["INT8 Conv"] and {"GridSample", "Exp", "LayerNormalization"} < errors.keys()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_non_finite_output_away_from_the_peak_is_an_error(value, toy, scene):
    from siamedge.runtime.tracking.track import Track

    with closing(VariantSelector(Bundle(toy), RunOptions("onnxruntime")).load_best_network()) as network:
        target = Track(network)
        target.init(scene.render_frame(0), scene.boxes[0])
        session = target.local_search.sessions[0]
        run = session.run

        def run_with_fault(count):
            outputs = run(count)
            outputs["response"][-1, 0, 0, 0] = value
            return outputs

        session.run = run_with_fault
        with pytest.raises(EngineError, match="NaN or infinity"):
            target.update(scene.render_frame(1))
        session.run = run
        assert compute_iou(target.update(scene.render_frame(1)).box, scene.boxes[1]) > 0.7
