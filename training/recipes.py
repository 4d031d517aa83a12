"""The recipes that `train` accepts by name: a network family, and the settings that its paper trains it with."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import ValidationError

from siamedge.models.architectures.siamfc import V2_WIDTHS
from siamedge.runtime.errors import InputError, summarize_error
from siamedge.training.config import TrainingConfig


@dataclass(frozen=True)
class Recipe:
    """The defaults of a training run.

    Attributes:
        family: A key of `FAMILIES`.
        training: Fields of `TrainingConfig`.
        model: Structure and tracking settings of a new network. A fine-tuned one keeps those of its checkpoint.
        transfer: Fields of `TrainingConfig` that apply only if the backbone starts from trained weights.
    """

    family: str
    training: Mapping[str, Any] = field(default_factory=dict)
    model: Mapping[str, Any] = field(default_factory=dict)
    transfer: Mapping[str, Any] = field(default_factory=dict)

    def resolve_settings(
        self, settings: Mapping[str, Any], *, is_fine_tuning: bool = False
    ) -> tuple[TrainingConfig, dict[str, Any]]:
        """Return the training configuration, and the structure and tracking settings, with `settings` applied.

        Raises:
            InputError: If a training setting is invalid.
        """
        overrides = {key: value for key, value in settings.items() if key in TrainingConfig.model_fields}
        values = {**self.training, **overrides}
        try:
            config = TrainingConfig(
                **{**self.transfer, **values} if is_fine_tuning or values.get("pretrained") else values
            )
        except ValidationError as error:
            raise InputError(f"A training setting is invalid: {summarize_error(error)}.") from error
        model_settings = {key: value for key, value in settings.items() if key not in overrides}
        return config, model_settings if is_fine_tuning else {**self.model, **model_settings}


_FORMAT1_SIAMCAR = Recipe(
    "siamcar",
    {
        "epochs": 20,
        "batch_size": 96,
        "pairs_per_epoch": 600_000,
        "first_lr": 1e-3,
        "last_lr": 5e-4,
        "weight_decay": 1e-4,
        "frozen_share": 0.5,
        "pretrained": "timm/resnet50.a1_in1k",
        "iou_weight": 3.0,
        "max_shift_px": 64.0,
        "max_zoom": 0.18,
    },
)
_SIAMCAR = Recipe(
    "siamcar",
    {**_FORMAT1_SIAMCAR.training, "first_lr": 5e-3, "warmup_share": 0.25, "blur_probability": 0.2},
    transfer={"frozen_stages": 2, "backbone_lr_factor": 0.1},
)
RECIPES = {
    "siamfc": Recipe("siamfc"),
    "siamfc-v2": Recipe("siamfc", model={"widths": V2_WIDTHS, "pool_stride": 1}),
    "siamfc-v3-focal": Recipe(
        "siamfc",
        {"class_loss": "focal"},
        {"widths": (192, 512, 768, 768, 512), "groups": (1, 1, 1, 1, 1), "last_norm": True, "pool_stride": 2},
    ),
    "siamfc-attention": Recipe("siamfc-attention", {"iou_weight": 1.0}),
    "siamcar": _SIAMCAR,
    "siamdcff": replace(_SIAMCAR, family="siamdcff", model={"smooth_size": False}),
}
FORMAT1_RECIPES = {"siamcar": _FORMAT1_SIAMCAR, "siamdcff": replace(_FORMAT1_SIAMCAR, family="siamdcff")}
"""A format 1 checkpoint stores only a hash of its settings, so resuming it needs the defaults that it started with."""


def get_recipe(name: str) -> Recipe:
    """Return the recipe `name`. Raises InputError if there is none."""
    if name not in RECIPES:
        raise InputError(f"Cannot train '{name}'. Choose one of {', '.join(RECIPES)}.")
    return RECIPES[name]
