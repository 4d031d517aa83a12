"""Training a built-in network, on any number of processes that `accelerate launch` or `torchrun` starts."""

import logging
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs

from siamedge.data.datasets import Data
from siamedge.models.base import TrackerModel
from siamedge.models.engine import create_torch_network
from siamedge.models.registry import build_model, load_model
from siamedge.models.unpickling import load_torch_file
from siamedge.runtime import defaults
from siamedge.runtime.errors import InputError
from siamedge.runtime.files import compute_digest
from siamedge.runtime.io.overwrite import check_outputs
from siamedge.training.config import TrainingConfig
from siamedge.training.datasets import Datasets, TrainingData, read_datasets
from siamedge.training.initialization import initialize_weights
from siamedge.training.pairs import PairDataset
from siamedge.training.recipes import FORMAT1_RECIPES, Recipe, get_recipe
from siamedge.training.trainer import EpochResult, Trainer

log = logging.getLogger("siamedge")


class _Run(NamedTuple):
    """A run's settings and initial network. Checkpoints store `digest`, so a change to either stops them resuming."""

    config: TrainingConfig
    model: TrackerModel
    digest: str


def train(
    model: str,
    data: TrainingData,
    output: str | Path,
    *,
    settings: Mapping[str, Any] | None = None,
    init: str | Path | None = None,
    validation_data: Data | None = None,
    mixed_precision: str | None = None,
    workers: int = defaults.TRAINING_WORKERS,
) -> list[EpochResult]:
    """Train a built-in network, or resume its training from `output`.

    Args:
        model: The recipe: "siamfc", "siamfc-v2", "siamfc-v3-focal", "siamfc-attention", "siamcar" or "siamdcff".
        data: A dataset or a list of datasets: annotated sequences, COCO, Pascal VOC, ImageNet DET or VID, or pysot's
            crops. Of a dataset's root, only the training split is used.
        output: The checkpoint, which is replaced atomically every 200 steps and after each epoch.
        settings: Fields of `TrainingConfig`, and the network's structure and tracking settings.
        init: A checkpoint to fine-tune. Its structure and tracking settings are kept.
        validation_data: The sequences to track after each epoch. By default they are the `val` split of the sequences
            in `data`, or one in ten of them.
        mixed_precision: "no", "fp16" or "bf16". By default Accelerate's configuration decides.
        workers: The number of data loader processes.

    Returns:
        The results of all epochs in the main process, and an empty list in the others.

    Raises:
        InputError: If an argument is invalid, `output` is from other settings or data, or the loss is not finite.
        CheckpointError: If `init` or `output` is unreadable, or `init` does not fit the network.
    """
    output, recipe, settings = Path(output), get_recipe(model), settings or {}
    datasets = read_datasets(data, validation_data, recipe.resolve_settings(settings)[0].frame_aspect_ratio)
    check_outputs([output], [*datasets.paths, init])
    run = _create_run(recipe, settings, init, datasets)
    resume_state = load_torch_file(output).content if output.exists() else None
    if output.exists():
        stored_digest = resume_state.get("run") if isinstance(resume_state, Mapping) else None
        if stored_digest != run.digest and model in FORMAT1_RECIPES:
            run = _create_run(FORMAT1_RECIPES[model], settings, init, datasets)
        if stored_digest != run.digest:
            raise InputError(
                f"{output} exists, from other settings or data. Choose another `output`, "
                "and pass this file as `init` to fine-tune it."
            )

    accelerator = _create_accelerator(run.config, mixed_precision)
    frames_directory = output.with_name(f".{output.name}.frames")  # Kept after an interruption, for resuming.
    with accelerator.local_main_process_first():
        if not (init or resume_state):
            initialize_weights(run.model, run.config.pretrained)
        tables = datasets.create_tables(frames_directory)
    pairs = PairDataset(tables, create_torch_network(run.model).decoder, run.config)
    for table in tables if accelerator.is_main_process else ():
        counts = (table.target_count, table.box_count, table.dropped_count)
        log.info("%s: %d targets with %d boxes; dropped %d boxes that are too small or not finite", table.name, *counts)

    trainer = Trainer(accelerator, run.model, run.config, output, run.digest)
    if resume_state:
        trainer.restore_state(resume_state)
    while trainer.step < run.config.epochs * trainer.steps_per_epoch:
        trainer.train_epoch(pairs, datasets.validation, workers)
    accelerator.wait_for_everyone()
    if accelerator.is_local_main_process:
        shutil.rmtree(frames_directory, ignore_errors=True)
    accelerator.end_training()
    return trainer.history if accelerator.is_main_process else []


def _create_run(recipe: Recipe, settings: Mapping[str, Any], init: str | Path | None, datasets: Datasets) -> _Run:
    config, model_settings = recipe.resolve_settings(settings, is_fine_tuning=bool(init))
    torch.manual_seed(config.seed)
    model = load_model(init, recipe.family, model_settings) if init else build_model(recipe.family, model_settings)
    digest = compute_digest(
        config.dump_for_hashing(),
        model.structure,
        model.tracking_settings.dump_for_hashing(),
        model.checkpoint_sha256,
        datasets.summarize_for_hashing(),
    )
    return _Run(config, model, digest)


def _create_accelerator(config: TrainingConfig, mixed_precision: str | None) -> Accelerator:
    ddp_options = DistributedDataParallelKwargs(find_unused_parameters=config.frozen_share + config.frozen_stages > 0)
    accelerator = Accelerator(
        mixed_precision=mixed_precision, cpu=not torch.cuda.is_available(), kwargs_handlers=[ddp_options]
    )
    if config.batch_size % accelerator.num_processes:
        raise InputError(f"{accelerator.num_processes} processes cannot divide batch_size={config.batch_size} evenly.")
    return accelerator
