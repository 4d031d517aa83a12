"""One contract for every engine. TensorRT's part runs wherever there is a GPU."""

import os
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
from helpers import compute_relative_error

from siamedge.runtime import Bundle, Tracker
from siamedge.runtime.boxes import compute_iou
from siamedge.runtime.bundle.manifest import PROBES
from siamedge.runtime.engines import EngineOptions, open_engine
from siamedge.runtime.errors import EngineError, NotBuiltError
from siamedge.runtime.inference.selection import VariantSelector
from siamedge.runtime.options import RunOptions

PRECISIONS = {"openvino": "fp32 bf16 int8", "onnxruntime": "fp32 int8", "tensorrt": "fp32 fp16 int8"}
VARIANT_NAMES = [f"{backend}-{precision}" for backend, names in PRECISIONS.items() for precision in names.split()]


def create_options_or_skip(variant_name, **more):
    backend, precision = variant_name.split("-")
    try:
        engine = open_engine(backend, EngineOptions())
    except EngineError as error:
        pytest.skip(f"no {backend} here: {error}")
    if precision not in engine.precisions:
        pytest.skip(f"{engine.hardware} has no {precision}")
    return RunOptions(backend, precision, **more)


@pytest.fixture(params=VARIANT_NAMES)
def options(request):
    return create_options_or_skip(request.param)


@pytest.mark.parametrize("adaptive", [False, True])
def test_follows_the_target(options, adaptive, calibrated, scene):
    with Tracker(calibrated, options.backend, options.precision, adaptive=adaptive) as tracker:
        tracker.init(scene.render_frame(0), scene.boxes[0])
        assert compute_iou([tracker.update(frame).box for frame in scene], scene.boxes).mean() > 0.75


def test_sessions_keep_their_own_template_and_crops(options, calibrated):
    bundle = Bundle(calibrated)
    probes = bundle.load_arrays(PROBES)
    with closing(VariantSelector(bundle, options).load_best_network()) as network:
        sessions = [network.search.create_session(2) for _ in range(2)]
        for session, template in zip(sessions, probes["template"], strict=True):
            session.bind_template_features(network.encode_template(template))
            session.crops[:] = probes["search"]
        for index, session in enumerate(sessions):
            assert compute_relative_error(session.run()["response"][index], probes["255/response"][index]) < 0.1
            assert len(session.run(1)["response"]) == 1
            session.close()


def test_the_profile_shows_the_precision_that_runs(options, calibrated):
    bundle = Bundle(calibrated)
    probes = bundle.load_arrays(PROBES)
    with closing(VariantSelector(bundle, options).load_best_network()) as network:
        layers = network.search.profile(probes["search"][0], network.encode_template(probes["template"][0]), 3)
    assert options.precision in {layer.precision for layer in layers if "conv" in layer.kind.lower()}
    assert sum(layer.ms for layer in layers) > 0


def test_tensorrt_without_build_fails_at_once(calibrated, tmp_path):
    create_options_or_skip("tensorrt-fp16")
    with pytest.raises(NotBuiltError):
        Tracker(calibrated, "tensorrt", build=False, cache_dir=tmp_path)


def test_int8_does_not_saturate_without_vnni(calibrated):
    """Against the same file on this processor. A bright crop makes the largest sums."""
    script = """
import sys, numpy as np
from siamedge.runtime import Bundle, RunOptions
from siamedge.runtime.inference.selection import VariantSelector
bundle = Bundle(sys.argv[1])
network = VariantSelector(bundle, RunOptions("openvino", "int8")).load_best_network()
probes = bundle.load_arrays("probes.npz")
session = network.search.create_session()
session.bind_template_features(network.encode_template(probes["template"][0]))
session.crops[0] = np.maximum(probes["search"][0], 100)
sys.stdout.buffer.write(session.run()["response"].tobytes())
"""
    native, avx2 = (
        np.frombuffer(
            subprocess.check_output([sys.executable, "-c", script, calibrated], env=os.environ | limit), np.float32
        )
        for limit in ({}, {"ONEDNN_MAX_CPU_ISA": "AVX2"})
    )
    assert compute_relative_error(avx2, native) < 0.05
