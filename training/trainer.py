"""The training loop of one run, with its validation and checkpoints."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

from siamedge.data.sequence import TrackingSequence
from siamedge.evaluation import segments
from siamedge.evaluation.comparison import compute_ope_curves
from siamedge.models.base import TrackerModel
from siamedge.models.engine import create_torch_network
from siamedge.runtime.bundle.settings import FrozenModel
from siamedge.runtime.errors import InputError
from siamedge.runtime.files import write_atomically
from siamedge.runtime.progress import create_progress_bar
from siamedge.training.config import TrainingConfig
from siamedge.training.losses import compute_loss
from siamedge.training.pairs import PairDataset
from siamedge.training.schedule import compute_learning_rate, create_optimizer, freeze_backbone, set_learning_rate

log = logging.getLogger("siamedge")

SAVE_INTERVAL_STEPS = 200
VALIDATION_FRAME_COUNT = 600


class EpochResult(FrozenModel):
    """The mean loss and the validation score of one epoch. `number` starts at 1."""

    number: int
    loss: float
    auc: float | None
    """The success AUC of short segments of the validation sequences. None if there are none."""


def measure_segment_auc(
    model: TrackerModel, sequences: list[TrackingSequence], frame_count: int, device: str = "cpu"
) -> float | None:
    """Return the mean success AUC of segments of `sequences` with about `frame_count` frames in all, or None."""
    network = create_torch_network(model, device)
    segment_plan = (
        segments.plan_segments(sequences, min(frame_count, 4 * segments.SEGMENT_STEPS * len(sequences)))
        if sequences
        else {}
    )
    curves = (
        compute_ope_curves(sequence, segments.track_segments(network, sequence, sequence_segments))
        for sequence, sequence_segments in segment_plan.items()
    )
    aucs = [curve.auc for curve in curves if curve]
    return float(np.mean(aucs)) if aucs else None


class Trainer:
    """The optimizer and the progress of one run, which it saves to `output` with `run_digest`."""

    def __init__(
        self, accelerator: Accelerator, model: TrackerModel, config: TrainingConfig, output: Path, run_digest: str
    ) -> None:
        self._accelerator, self._model, self._config, self._output, self._run_digest = (
            accelerator,
            model,
            config,
            output,
            run_digest,
        )
        network = model.network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._network, self._optimizer = accelerator.prepare(network, create_optimizer(network, config))
        self.steps_per_epoch = math.ceil(config.pairs_per_epoch / config.batch_size)
        self.step, self._loss_sum = 0, 0.0
        self.history: list[EpochResult] = []

    def restore_state(self, resume_state: Mapping[str, Any]) -> None:
        """Restore the weights, the optimizer and the progress from a checkpoint's content."""
        self._model.network.load_state_dict(resume_state["state_dict"])
        self._optimizer.load_state_dict(resume_state["optimizer"])
        if self._accelerator.scaler and resume_state["scaler"]:
            self._accelerator.scaler.load_state_dict(resume_state["scaler"])
        self.step, self._loss_sum = resume_state["step"], resume_state["loss_sum"]
        self.history = [EpochResult(**epoch) for epoch in resume_state["history"]]
        log.info("Resuming from step %d", self.step)

    def _save_checkpoint(self) -> None:
        accelerator, model = self._accelerator, self._model
        if accelerator.is_main_process:
            state = {
                "epoch": len(self.history),
                "state_dict": {key: tensor.contiguous() for key, tensor in model.network.state_dict().items()},
                "settings": {**model.structure, **model.tracking_settings.model_dump(mode="json")},
                "optimizer": self._optimizer.state_dict(),
                "scaler": accelerator.scaler and accelerator.scaler.state_dict(),
                "run": self._run_digest,
                "step": self.step,
                "loss_sum": self._loss_sum,
                "history": [epoch.model_dump() for epoch in self.history],
            }
            with write_atomically(self._output) as path:
                torch.save(state, path)

    def train_epoch(self, pairs: PairDataset, validation_sequences: list[TrackingSequence], workers: int) -> None:
        """Train on the remaining steps of the current epoch, then validate and save."""
        accelerator, config, epoch = self._accelerator, self._config, self.step // self.steps_per_epoch
        self._network.train()
        freeze_backbone(self._model.network.get_submodule("backbone"), config, epoch)
        end_step, batch_size = (epoch + 1) * self.steps_per_epoch, config.batch_size
        process_index, process_count = accelerator.process_index, accelerator.num_processes
        batches = [
            list(range(step * batch_size + process_index, (step + 1) * batch_size, process_count))
            for step in range(self.step, end_step)
        ]
        loader = DataLoader(pairs, batch_sampler=batches, num_workers=workers)
        for batch in (
            create_progress_bar(loader, f"Epoch {epoch + 1}", unit="step") if accelerator.is_main_process else loader
        ):
            self._loss_sum += self.train_step(*(tensor.to(accelerator.device) for tensor in batch))
            if self.step % SAVE_INTERVAL_STEPS == 0 and self.step < end_step:
                self._save_checkpoint()
        if accelerator.is_main_process:
            auc = measure_segment_auc(
                self._model, validation_sequences, VALIDATION_FRAME_COUNT, str(accelerator.device)
            )
            self.history.append(EpochResult(number=epoch + 1, loss=self._loss_sum / self.steps_per_epoch, auc=auc))
            log.info(
                "Epoch %d of %d: loss %.4f, AUC %s",
                epoch + 1,
                config.epochs,
                self.history[-1].loss,
                auc and round(auc, 3),
            )
        self._loss_sum = 0.0
        self._save_checkpoint()
        accelerator.wait_for_everyone()

    def train_step(self, z: torch.Tensor, x: torch.Tensor, target: torch.Tensor) -> float:
        """Run one optimizer step and return its loss."""
        config, network = self._config, self._model.network
        step_count = config.epochs * self.steps_per_epoch
        set_learning_rate(self._optimizer, compute_learning_rate(config, self.step, step_count))
        loss = compute_loss(
            self._network(network.convert_opencv_crops(z), network.convert_opencv_crops(x)),
            target,
            self._model.tracking_settings.stride_px,
            config,
        )
        if not loss.isfinite():
            raise InputError(f"The loss is {loss.item()} at step {self.step}. Start again with a lower first_lr.")
        self._optimizer.zero_grad()
        self._accelerator.backward(loss)
        self._accelerator.clip_grad_norm_(self._network.parameters(), config.max_gradient_norm)
        self._optimizer.step()
        self.step += 1
        return loss.item()
