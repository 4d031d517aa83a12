"""State, online templates and `update_template`, on a bundle whose inputs show what it has been given."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from siamedge.benchmarks.regression.replay import replay_sequence
from siamedge.calibration.samples import collect_samples, compute_iou_error
from siamedge.data.datasets import read_sequences
from siamedge.evaluation.comparison import measure_step_agreement
from siamedge.evaluation.segments import sample_segments, track_segments
from siamedge.export.writer import BundleWriter
from siamedge.runtime import MultiTracker, Tracker
from siamedge.runtime.bundle.manifest import PROBES, AdaptivePolicy, ModelEntry
from siamedge.runtime.bundle.settings import BoxSettings, ResponseSettings
from siamedge.runtime.decoders import create_decoder
from siamedge.runtime.engines import EngineOptions, open_engine
from siamedge.runtime.errors import EngineError, InputError
from siamedge.runtime.inference.probes import run_probes
from siamedge.runtime.tracking.memory import split_outputs
from siamedge.runtime.tracking.track import Track

HEADER = '<ir_version: 8, opset_import: ["": 17]>'
# The features are the two crops' mean intensities, and the state counts frames.
TEMPLATE_GRAPH = """
template (uint8[1,16,16,3] template_crop, uint8[1,16,16,3] online_template_crop)
    => (float[1,1,1,1] first_level, float[1,1,1,1] online_level, float[1,1,1,1] state_0) {
    first = Cast <to = 1> (template_crop)
    online = Cast <to = 1> (online_template_crop)
    first_level = ReduceMean (first)
    online_level = ReduceMean (online)
    state_0 = Sub (first_level, first_level)
}"""
# The box moves right in proportion to the state, and the score is above 0.5 for an intensity above 100.
SEARCH_GRAPH = """
search (uint8[1,32,32,3] search_crop, float[1,1,1,1] first_level, float[1,1,1,1] online_level, float[1,1,1,1] state_0)
    => (float[1,4,1,1] box, float[1,1,1,1] score, float[1,1,1,1] next_state_0)
    <float[1,4,1,1] centered = {0.5, 0.5, 0.25, 0.25}, float[1,4,1,1] gain = {STATE_GAIN, 0, 0, 0},
     float one = {1}, float offset = {100}, float scale = {0.01}, float weight = {0.001}> {
    pixels = Cast <to = 1> (search_crop)
    level = ReduceMean (pixels)
    difference = Sub (first_level, online_level)
    weighted = Mul (difference, weight)
    total = Add (level, weighted)
    shifted = Sub (total, offset)
    score = Mul (shifted, scale)
    shift = Mul (state_0, gain)
    box = Add (centered, shift)
    next_state_0 = Add (state_0, one)
}"""
STATE_GAIN, BOX = 0.001, (100, 100, 20, 20)
SETTINGS = BoxSettings(template_px=16, search_px=32, has_score=True, online_template_interval=4)


def write_bundle(directory, state_gain=STATE_GAIN, settings=SETTINGS):
    """Write a bundle whose probes are those of a network with `STATE_GAIN`, and whose graph has `state_gain`."""
    writer, engine = BundleWriter(directory), open_engine("onnxruntime", EngineOptions(threads=1))

    def add_graph(role, text):
        model = ir.from_proto(onnx.shape_inference.infer_shapes(onnx.parser.parse_model(HEADER + text)))
        return writer.add_graph(model, f"{role}.onnx", "weights.bin").model_copy(update={"role": role})

    entries = [
        add_graph("template", TEMPLATE_GRAPH),
        add_graph("search", SEARCH_GRAPH.replace("STATE_GAIN", str(STATE_GAIN))),
    ]
    template, search = (engine.load(directory / entry.file, entry, "fp32") for entry in entries)
    rng = np.random.default_rng(0)
    probes = {"template": rng.integers(256, size=(2, 16, 16, 3)), "search": rng.integers(256, size=(2, 32, 32, 3))}
    probes = {role: crops.astype(np.uint8) for role, crops in probes.items()}
    writer.add_arrays(PROBES, probes | run_probes(template, [search], probes))
    add_graph("search", SEARCH_GRAPH.replace("STATE_GAIN", str(state_gain)))
    model = ModelEntry(name="counter", color="bgr", structure={}, checkpoint_sha256=None, parameters=0, counts={})
    return writer.update(model=model, tracking=settings, tools={}, graphs=entries)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return write_bundle(tmp_path_factory.mktemp("stateful"))


@pytest.fixture
def network(bundle):
    with Tracker(bundle, "onnxruntime", "fp32", threads=1) as tracker:
        yield tracker.network


def make_frame(level):
    return np.full((240, 320, 3), level, np.uint8)


def get_input(track, name):
    return track.local_search.sessions[0].template_features[name].item()


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino", "auto"])
@pytest.mark.parametrize("confidence", [False, True])
def test_each_frame_uses_the_previous_frames_state_and_init_resets_it(bundle, backend, confidence):
    frame = make_frame(120)
    with Tracker(bundle, backend, confidence=confidence) as tracker:
        for _ in range(2):
            tracker.init(frame, BOX)
            shifts = [tracker.update(frame, around=BOX).box.x - BOX[0] for _ in range(6)]
            assert shifts == pytest.approx(80 * STATE_GAIN * np.arange(6), abs=1e-4)


def test_redetection_tiles_do_not_advance_the_state(network, scene):
    with closing(Track(network, recover=True)) as track:
        track.init(scene.render_frame(0), scene.boxes[0])
        for frame in [scene.render_frame(0)] * 2 + [np.zeros_like(scene.render_frame(0))] * 6:
            track.update(frame)
        assert track.local_search.stats.full_passes > 16
        assert get_input(track, "state_0") == 8


def test_a_repeated_full_crop_does_not_advance_the_state(network):
    policy = AdaptivePolicy(choice=network.variant_key, crop_px=32, min_confidence=1, reach=1)
    with closing(Track(replace(network, small=network.search, policy=policy))) as track:
        track.local_search.margin_cells = 0.1
        track.init(make_frame(120), BOX)
        track.update(make_frame(120))
        assert track.local_search.stats.full_passes == 1
        assert track.local_search.sessions[1].crops.all()
        assert [session.template_features["state_0"].item() for session in track.local_search.sessions] == [1, 1]


def test_the_state_of_a_multiscale_search_is_that_of_its_first_crop():
    outputs = {"response": np.zeros((3, 1, 5, 5)), "next_state_0": np.arange(18).reshape(6, 3)}
    maps, state = split_outputs(outputs, {"template_0": np.zeros(4), "state_0": np.zeros((2, 3))})
    assert maps.keys() == ResponseSettings().get_output_channels().keys()
    assert state["state_0"].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert not np.shares_memory(state["state_0"], outputs["next_state_0"])


def test_a_frame_that_fails_after_the_search_does_not_advance_the_state(network, monkeypatch):
    def raise_error(*_):
        raise EngineError("The embedding is not finite.")

    with closing(Track(network)) as track:
        track.init(make_frame(120), BOX)
        track.update(make_frame(120))
        monkeypatch.setattr(track._confidence_estimator, "estimate_confidence", raise_error)
        with pytest.raises(EngineError):
            track.update(make_frame(120))
        assert get_input(track, "state_0") == 1


@pytest.mark.parametrize("confidence", [False, True])
def test_the_online_template_is_each_intervals_best_crop_or_else_the_first_template(network, confidence):
    levels = [130, 200, 150, 90, 110, 120, 105, 140, 90, 80, 99, 70]
    with closing(Track(network, confidence=confidence)) as track:
        track.init(make_frame(50), BOX)
        online_levels = []
        for level in levels:
            track.update(make_frame(level))
            online_levels.append(get_input(track, "online_level"))
        assert online_levels == [50] * 3 + [200] * 4 + [140] * 4 + [50]
        assert (get_input(track, "first_level"), get_input(track, "state_0")) == (50, len(levels))


@pytest.mark.parametrize("options", [{"confidence": False}, {}, {"recover": True}])
def test_update_template_replaces_one_targets_template_and_keeps_its_position(bundle, options):
    with MultiTracker(bundle, backend="onnxruntime", **options) as tracker:
        first, second = (tracker.add(make_frame(120), BOX) for _ in range(2))
        previous_box = [tracker.update(make_frame(120)) for _ in range(3)][-1][first].box
        frame = make_frame(120)
        frame[:80, :80] = 30
        tracker.update_template(first, frame, (30, 30, 20, 20))
        names = ("first_level", "online_level", "state_0")
        assert [get_input(tracker._tracks[first], name) for name in names] == [30, 30, 0]
        assert [get_input(tracker._tracks[second], name) for name in names] == [120, 120, 3]
        assert tracker.update(make_frame(120))[first].box == pytest.approx(previous_box)
        with pytest.raises(InputError, match="no target 7"):
            tracker.update_template(7, frame, BOX)


def test_update_template_refuses_bad_input_and_changes_nothing(bundle):
    with Tracker(bundle, "onnxruntime") as tracker:
        with pytest.raises(InputError, match="before update_template"):
            tracker.update_template(make_frame(30), BOX)
        tracker.init(make_frame(120), BOX)
        with pytest.raises(InputError, match="outside"):
            tracker.update_template(make_frame(30), (900, 0, 20, 20))
        with pytest.raises(InputError, match="the first was"):
            tracker.update_template(make_frame(30)[:200], BOX)
        assert get_input(tracker._track, "first_level") == 120


def test_update_template_changes_the_target_of_a_correlation_tracker(toy, scene):
    frame, (x, y, w, h) = scene.render_frame(0), scene.boxes[0]
    other_box = (x + 0.5 * w, y, w, h)
    with Tracker(toy, "onnxruntime") as tracker:
        tracker.init(frame, scene.boxes[0])
        tracker.update(frame)
        tracker.update_template(frame, other_box)
        results = [tracker.update(frame) for _ in range(4)]
    assert results[-1].box == pytest.approx(other_box, abs=5)
    assert results[-1].state == "tracking"


def test_output_validation_covers_layers_that_a_zero_state_hides(tmp_path):
    with pytest.raises(EngineError, match="frame 2/box"):
        Tracker(write_bundle(tmp_path, state_gain=0.1), "onnxruntime", "fp32")


def test_the_interval_must_match_the_template_graph(tmp_path):
    with pytest.raises(ValueError, match="online_template_interval must be set"):
        write_bundle(tmp_path, settings=SETTINGS.model_copy(update={"online_template_interval": None}))
    with pytest.raises(ValueError, match="needs has_score"):
        BoxSettings(online_template_interval=200)


def test_step_agreement_on_part_of_a_segment_starts_from_that_frames_state(network, scenes):
    sequence = read_sequences(scenes / "unseen")[0]
    reference = track_segments(network, sequence, sample_segments(sequence, 2, steps=20))
    steps = measure_step_agreement(network, sequence, reference, max_steps=4)
    assert [step.frame - reference[index // 4].start for index, step in enumerate(steps)] == [
        9,
        10,
        11,
        12,
        17,
        18,
        19,
        20,
    ]
    assert [step.agreement for step in steps] == pytest.approx([1] * 8)


def test_calibration_samples_hold_the_state_that_their_frame_started_from(network, scenes):
    samples = collect_samples(network, read_sequences(scenes / "unseen")[:1], 4)
    assert sorted(sample.template["state_0"].item() for sample in samples) == [0, 4, 8, 12]
    assert compute_iou_error(network.search, create_decoder(SETTINGS, 1), samples) == pytest.approx(0, abs=1e-9)


def test_a_replay_of_original_results_advances_the_state(network, scenes):
    sequence = read_sequences(scenes / "unseen")[0]
    (segment,) = track_segments(network, sequence, sample_segments(sequence, 1, steps=20))
    replay = replay_sequence(network, sequence, np.array([segment.box, *segment.boxes]))
    assert (replay.step_count, replay.mismatches) == (20, [])
