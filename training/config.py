"""The training hyperparameters."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from siamedge.runtime.bundle.settings import Fraction, FrozenModel


class TrainingConfig(FrozenModel):
    """Training hyperparameters. The field names are documented settings, and are hashed to identify a resumable run."""

    format2_keys: ClassVar[tuple[str, ...]] = (
        "warmup_share",
        "warmup_factor",
        "frozen_stages",
        "backbone_lr_factor",
        "blur_probability",
        "dataset_weights",
        "frame_aspect_ratio",
    )

    epochs: PositiveInt = 50
    batch_size: PositiveInt = 8
    pairs_per_epoch: PositiveInt = 9335
    """One pair for each of GOT-10k's training videos."""
    first_lr: PositiveFloat = 1e-2
    """The learning rate at the end of the warm-up, where the decay starts."""
    last_lr: PositiveFloat = 1e-5
    warmup_share: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The fraction of the steps in which the learning rate rises from `warmup_factor` × `first_lr`."""
    warmup_factor: Annotated[float, Field(gt=0, le=1)] = 0.2
    momentum: Fraction = 0.9
    weight_decay: NonNegativeFloat = 5e-4
    max_gradient_norm: PositiveFloat = 10.0
    frozen_share: Fraction = 0.0
    """The fraction of the epochs, from the start, in which the whole backbone is frozen."""
    frozen_stages: Annotated[int, Field(ge=0, le=4)] = 0
    """How many of the backbone's five stages, from the input, are never trained. A ResNet's stem is the first."""
    backbone_lr_factor: PositiveFloat = 1.0
    pretrained: str | None = None
    """A ResNet-50 on Hugging Face, or a local safetensors file, for the backbone."""
    class_loss: Literal["balanced", "focal"] = "balanced"
    iou_weight: NonNegativeFloat = 0.0
    max_gap_frames: PositiveInt | tuple[PositiveInt, ...] = 100
    """One value, or one for each dataset."""
    max_shift_px: NonNegativeFloat = 32.0
    max_zoom: Annotated[float, Field(ge=0, lt=1)] = 0.05
    blur_probability: Fraction = 0.0
    """The fraction of the search crops that get motion blur."""
    dataset_weights: PositiveFloat | tuple[PositiveFloat, ...] = 1.0
    """The relative number of pairs from each dataset."""
    frame_aspect_ratio: PositiveFloat | None = None
    """The frames' width divided by their height, for a pysot dataset whose boxes are fractions of the frame."""
    seed: NonNegativeInt = 0

    def dump_for_hashing(self) -> dict[str, Any]:
        """Return the settings without the format 2 keys that have their defaults, so that format 1 hashes hold."""
        fields = type(self).model_fields
        return self.model_dump(exclude={key for key in self.format2_keys if self.__dict__[key] == fields[key].default})
