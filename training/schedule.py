"""The learning rate of each step, and the layers that each epoch trains."""

from torch import nn, optim

from siamedge.training.config import TrainingConfig


def compute_learning_rate(config: TrainingConfig, step: int, step_count: int) -> float:
    """Return the rate of `step`: a geometric rise to `first_lr` in the warm-up, then a geometric decay to `last_lr`."""
    warmup_steps = int(config.warmup_share * step_count)
    if step < warmup_steps:
        return config.first_lr * config.warmup_factor ** (1 - step / warmup_steps)
    progress_fraction = (step - warmup_steps) / max(1, step_count - warmup_steps - 1)
    return config.first_lr * (config.last_lr / config.first_lr) ** progress_fraction


def create_optimizer(network: nn.Module, config: TrainingConfig) -> optim.SGD:
    """Return SGD with one parameter group for each distinct `lr_factor`, so that format 1's single group loads."""
    parameters_by_factor: dict[float, list[nn.Parameter]] = {}
    for name, parameter in network.named_parameters():
        factor = config.backbone_lr_factor if name.startswith("backbone.") else 1.0
        parameters_by_factor.setdefault(factor, []).append(parameter)
    groups = [{"params": parameters, "lr_factor": factor} for factor, parameters in parameters_by_factor.items()]
    return optim.SGD(groups, config.first_lr, config.momentum, weight_decay=config.weight_decay)


def set_learning_rate(optimizer: optim.Optimizer, learning_rate: float) -> None:
    """Set the rate of each group from `create_optimizer`. A group restored from format 1 has no `lr_factor`."""
    for group in optimizer.param_groups:
        group["lr"] = learning_rate * group.get("lr_factor", 1.0)


def freeze_backbone(backbone: nn.Module, config: TrainingConfig, epoch_index: int) -> None:
    """Fix the weights and BatchNorm statistics of the stages that are frozen in this epoch, and release the others."""
    is_unfrozen, stage_number = epoch_index >= int(config.frozen_share * config.epochs), 0
    for name, child in backbone.named_children():
        stage_number += name.startswith(("conv", "layer"))  # `bn1` and `attentionN` belong to the preceding stage.
        is_trained = is_unfrozen and stage_number > config.frozen_stages
        child.train(is_trained).requires_grad_(is_trained)
