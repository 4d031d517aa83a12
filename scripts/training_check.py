"""Train a narrow dual-attention SiamFC, and compare its AUC with the untrained network's and a static box's."""

import logging
import time
from pathlib import Path

import numpy as np
import torch
from common import create_parser, print_table

from siamedge.data.datasets import read_sequences
from siamedge.evaluation import segments
from siamedge.evaluation.comparison import compute_ope_curves
from siamedge.models.registry import build_model, load_model
from siamedge.training.initialization import initialize_weights
from siamedge.training.train import train
from siamedge.training.trainer import measure_segment_auc

MODEL_NAME, STRUCTURE, FRAME_COUNT = "siamfc-attention", {"widths": (16, 32, 48, 48, 32)}, 1400


def main() -> None:
    parser = create_parser(__doc__)
    for name in ("training_data", "test_data", "output"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--pairs", type=int, default=8000)
    arguments = parser.parse_args()
    logging.getLogger("siamedge").setLevel(logging.INFO)
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    schedule = {"epochs": 2, "pairs_per_epoch": arguments.pairs // 2, "last_lr": 1e-3}
    train(MODEL_NAME, arguments.training_data, arguments.output, settings=STRUCTURE | schedule, workers=0)
    print(f"Trained in {time.perf_counter() - wall_start:.0f} s ({time.process_time() - cpu_start:.0f} s of CPU)")

    sequences = read_sequences(arguments.test_data)
    torch.manual_seed(0)
    initialize_weights(untrained := build_model(MODEL_NAME, STRUCTURE), None)
    static_box_aucs = [
        compute_ope_curves(
            sequence,
            [segment.model_copy(update={"boxes": [segment.box] * segment.steps}) for segment in sequence_segments],
        ).auc
        for sequence, sequence_segments in segments.plan_segments(sequences, FRAME_COUNT).items()
    ]
    scores = {
        "trained": measure_segment_auc(load_model(arguments.output), sequences, FRAME_COUNT),
        "untrained": measure_segment_auc(untrained, sequences, FRAME_COUNT),
        "static box": np.mean(static_box_aucs),
    }
    print_table(("Tracker", "Segment AUC"), ((name, f"{auc:.3f}") for name, auc in scores.items()))


if __name__ == "__main__":
    main()
