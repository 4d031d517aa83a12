"""Calibration samples: template features and search crops recorded from the FP32 tracker."""

import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from siamedge.data.sequence import TrackingSequence
from siamedge.evaluation.segments import run_segments, sample_segments
from siamedge.runtime.boxes import CenterBox, compute_iou
from siamedge.runtime.bundle.manifest import SEARCH_CROP
from siamedge.runtime.decoders import Decoder
from siamedge.runtime.engines import Arrays, CompiledGraph
from siamedge.runtime.inference.network import LoadedNetwork
from siamedge.runtime.preprocessing.crop import crop_center
from siamedge.runtime.progress import create_progress_bar
from siamedge.runtime.tracking.track import Track

SAMPLES_PER_SEGMENT = 4
OVERFLOW_SAMPLE_COUNT = 32
# Frames between consecutive samples, which reduces their correlation.
FRAME_GAP = 4
# Caps each sample's error. Otherwise one near tie between two peaks would dominate the mean.
MAX_IOU_ERROR = 0.1


class GraphSample(Protocol):
    """The inputs of one run of a graph."""

    def create_feed(self, crop_px: int) -> dict[str, np.ndarray]:
        """Return the inputs by name, for the graph whose crop has the side `crop_px`."""


@dataclass(frozen=True)
class CalibrationSample:
    """The inputs of one FP32 update, with the boxes before and after it."""

    template: Arrays
    """The template features, and the state that the update started from."""
    crops: np.ndarray
    previous_box: CenterBox
    reference_box: CenterBox
    frame_size: tuple[int, ...]

    def create_feed(self, crop_px: int) -> dict[str, np.ndarray]:
        """Return graph inputs for `crop_px`, with a black and a white pixel so that the input range is 0 to 255."""
        crop = crop_center(self.crops[:1], crop_px).copy()
        crop[0, 0, 0], crop[0, -1, -1] = 0, 255
        return {SEARCH_CROP: crop, **self.template}


def iter_overflow_feeds(samples: list[CalibrationSample], crop_px: int) -> Iterator[dict[str, np.ndarray]]:
    """Yield the inputs on which FP16 overflow ranges are measured."""
    return (sample.create_feed(crop_px) for sample in samples[:OVERFLOW_SAMPLE_COUNT])


def limit_sequences(sequences: list[TrackingSequence], count: int) -> list[TrackingSequence]:
    """Return evenly spaced `sequences`, at most as many as `count` samples need."""
    return sequences[:: math.ceil(len(sequences) / math.ceil(count / SAMPLES_PER_SEGMENT))]


def collect_samples(
    network: LoadedNetwork, sequences: list[TrackingSequence], count: int, seed: int = 0
) -> list[CalibrationSample]:
    """Track `sequences` with `network`, and return about `count` samples, shuffled with `seed`."""
    segment_count, sequences = math.ceil(count / SAMPLES_PER_SEGMENT), limit_sequences(sequences, count)
    # A state reaches its usual range only on consecutive frames, so those between the samples are tracked too.
    frame_stride = 1 if network.is_stateful else FRAME_GAP

    def record_sample(track: Track, frame: np.ndarray, *_: int) -> CalibrationSample:
        inputs, previous_box = track.local_search.memory.inputs, track.center_box
        assert previous_box is not None
        track.update(frame)
        return CalibrationSample(
            inputs,
            track.local_search.sessions[0].crops.copy(),
            previous_box,
            track.last_detection.center_box,
            frame.shape[1::-1],
        )

    samples = []
    for sequence in create_progress_bar(sequences, "Collecting samples", unit="sequence"):
        segments = sample_segments(
            sequence, max(1, round(segment_count / len(sequences))), 1 + FRAME_GAP * (SAMPLES_PER_SEGMENT - 1)
        )
        offsets = [range(0, segment.steps, frame_stride) for segment in segments]
        recorded = run_segments(network, sequence, segments, record_sample, offsets.__getitem__, boxes_only=True)
        samples += [sample for segment in recorded for sample in segment[:: FRAME_GAP // frame_stride]]
    return [samples[index] for index in np.random.default_rng(seed).permutation(len(samples))]


def relabel_samples(
    graph: CompiledGraph, decoder: Decoder, samples: list[CalibrationSample]
) -> list[CalibrationSample]:
    """Return `samples` with the boxes of `graph` as their reference."""
    relabeled = []
    with closing(graph.create_session(len(decoder.scale_factors))) as session:
        for sample in samples:
            session.bind_template_features(sample.template)
            session.crops[:] = sample.crops
            center_box = decoder.decode(session.run(), sample.previous_box).center_box
            relabeled.append(
                replace(sample, reference_box=decoder.geometry.clip_to_frame(center_box, *sample.frame_size))
            )
    return relabeled


def compute_iou_error(graph: CompiledGraph, decoder: Decoder, samples: list[CalibrationSample]) -> float:
    """Return the mean of 1 − IoU between the boxes of `graph` and the reference, each capped at MAX_IOU_ERROR."""
    boxes, reference_boxes = (
        [decoder.geometry.to_box(sample.reference_box) for sample in items]
        for items in (relabel_samples(graph, decoder, samples), samples)
    )
    return float(np.minimum(1 - compute_iou(boxes, reference_boxes), MAX_IOU_ERROR).mean())
