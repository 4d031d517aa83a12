"""The configuration of the optional tracking stages, as stored in a manifest.

The upper limits on counts and sizes bound the time and memory that a manifest can request for one frame.
"""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from siamedge.runtime.bundle.settings import Fraction, FrozenModel

STAGE1_FEATURES = ("bias", "pattern_similarity", "score_change", "peak_change", "contrast_change", "displacement")
STAGE2_FEATURES = (
    *STAGE1_FEATURES[:-1],
    "score_level",
    "embedding_distance",
    "embedding_drift",
    "color_distance",
    "color_margin",
    "reference_age",
    "was_confirmed",
)

Probability = Annotated[float, Field(gt=0, lt=1)]
PatchSide = Annotated[int, Field(ge=4, le=128)]
ScaleFactors = Annotated[tuple[Annotated[float, Field(ge=0.1, le=10)], ...], Field(min_length=1, max_length=16)]


class ColorSettings(FrozenModel):
    """The color histograms of a box and its surroundings. Fitted confidence weights depend on these values."""

    sample_px: PatchSide = 32
    bin_count: Annotated[int, Field(ge=2, le=32)] = 12
    """For each of the three opponent color channels."""
    smoothing_bins: PositiveFloat = 0.6
    """The standard deviation of the Gaussian that keeps a color on a bin edge from alternating between bins."""
    surroundings_radius: PositiveFloat = 1.25
    """Where the surroundings start, in radii of the ellipse inscribed in the box."""
    normalized_level: PositiveFloat = 110
    """The surroundings' mean is scaled to this level, so that dark and bright scenes use equally many bins."""
    dark_level: PositiveFloat = 8
    """Added to that mean, which limits the gain in black frames."""


class ConfidenceSettings(FrozenModel):
    """The thresholds and update rates of the confidence stage."""

    lost_threshold: Probability = 0.1
    """The state is "lost" below this confidence."""
    tracking_threshold: Probability = 0.6
    """The state is "tracking" from this confidence, which also confirms an unconfirmed track."""
    stage2_threshold: Probability = 0.4
    """The second-stage classifier runs when the first-stage confidence is below this."""
    suspect_threshold: Probability = 0.25
    """Below this confidence, a loss is suspected."""
    reconfirmation_threshold: Probability = 0.95
    """The confidence that confirms a suspect track, or that replaces the appearance reference. A suspect track's
    confidence is reported on a scale on which this is `tracking_threshold`."""
    reconfirmation_timeout_frames: PositiveInt = 60
    """After this many consecutive frames at `suspect_threshold` or more, the track is confirmed."""
    learning_rate: Fraction = 0.3
    """The rate of the features' running averages at a confidence of 1."""
    appearance_update_interval: PositiveInt = 3
    """The minimum number of frames between updates of the appearance reference of a confirmed track."""
    max_reference_age: PositiveInt = 40
    """The `reference_age` feature saturates at this number of frames."""
    embedding_interval: PositiveInt = 10
    """Appearance distances are reused for up to this many frames while the box's thumbnail is unchanged."""
    max_pattern_distance: NonNegativeFloat = 0.7
    """The Euclidean distance up to which two normalized thumbnails count as unchanged."""
    lost_embedding_interval: PositiveInt = 4
    """Regardless of the thumbnail, they are reused for up to this many frames while the confidence is below both
    `lost_embedding_threshold` and `recheck_confidence_ratio` times its value at the last embedding."""
    lost_embedding_threshold: Fraction = 0.06
    recheck_confidence_ratio: PositiveFloat = 2
    thumbnail_px: PatchSide = 12
    negative_sample_count: Annotated[int, Field(ge=2, le=16)] = 4
    """The number of random textures whose mean pairwise distance normalizes embedding distances."""
    color: ColorSettings = Field(default_factory=ColorSettings)

    @model_validator(mode="after")
    def _check_threshold_order(self) -> "ConfidenceSettings":
        if not (
            self.lost_threshold <= self.suspect_threshold <= self.tracking_threshold <= self.reconfirmation_threshold
        ):
            raise ValueError(
                "expected lost_threshold <= suspect_threshold <= tracking_threshold <= reconfirmation_threshold"
            )
        return self


class TileSettings(FrozenModel):
    """The tiled global search."""

    band_starts: tuple[PositiveInt, PositiveInt] = (9, 25)
    """Splits the tiles, sorted by distance, into three bands. Each frame searches one tile of each band."""
    max_ring_count: Annotated[int, Field(ge=1, le=64)] = 12
    step_fraction: Annotated[float, Field(ge=0.1, le=1)] = 0.9
    """The distance between tiles, as a fraction of the extent that one search covers."""
    scale_factors: ScaleFactors = (0.6, 1.6)
    """A fourth band holds the nearest `scaled_tile_count` tiles at each of these sizes."""
    scaled_tile_count: Annotated[int, Field(ge=0, le=64)] = 5
    refinement_scale_factors: ScaleFactors = (1.0, 1.28, 0.78, 1.0, 1.65, 0.6)
    """A network corrects a wrong size slowly, so a hypothesis that is not lost is searched at each of these in turn."""
    skipped_band_indices: Annotated[tuple[Annotated[int, Field(ge=0, le=3)], ...], Field(min_length=1)] = (3, 3, 2)
    """If all four bands have tiles, the refinement replaces the search of each of these bands in turn."""
    size_penalty: NonNegativeFloat = 4.0
    """In log-odds, for the square of the change in log size."""


class BackgroundSettings(FrozenModel):
    """The stored image of the target's surroundings."""

    update_interval: PositiveInt = 8
    radius_sides: Annotated[float, Field(ge=1, le=16)] = 4
    """Its extent from the target, in template crop sides."""
    max_size_px: Annotated[int, Field(ge=64, le=4096)] = 1024
    template_side_px: PatchSide = 32
    """For matching, images are resized so that a template crop side has this length."""
    patch_px: PatchSide = 24
    match_threshold: Fraction = 0.8
    """The normalized cross-correlation from which a detection is background."""


class RedetectionSettings(FrozenModel):
    """The selection between a track and a re-detection hypothesis."""

    report_threshold: Probability = 0.85
    """The confidence from which a hypothesis is reported. The best of many tiles has a moderate one by chance."""
    competitor_margin: NonNegativeFloat = 0.5
    """The log-odds by which another object must exceed the hypothesis."""
    switch_frame_count: PositiveInt = 15
    """The track moves to a hypothesis on another object when that has been reported in this many frames."""
    scored_candidate_count: Annotated[int, Field(ge=1, le=5)] = 2
    """The number of a frame's new detections, ranked by the first stage, for which the template graph runs."""
    tiles: TileSettings = Field(default_factory=TileSettings)
    background: BackgroundSettings = Field(default_factory=BackgroundSettings)


class AdaptiveSettings(FrozenModel):
    """The part of adaptive scheduling that calibration does not tune. `AdaptivePolicy` holds the rest."""

    velocity_rate: Fraction = 0.5
    """The rate of the displacement's running average."""
    sample_px: Annotated[int, Field(ge=32, le=128)] = 48
    """For NCC matching, the area of a template crop is resized to this side."""
    patch_fraction: Annotated[float, Field(gt=0, le=1)] = 0.8
    """The fraction of the box's sides that is matched. Its corners are mostly background."""
    min_patch_px: Annotated[int, Field(ge=2, le=16)] = 8
    search_radius_px: Annotated[int, Field(ge=1, le=8)] = 3
    """A match farther than this from the predicted position is as likely to be moving background."""
    match_threshold: Fraction = 0.75
    """The normalized cross-correlation from which a frame is skipped. Rotation, blur and occlusion lower it."""
    unconfirmed_match_threshold: Fraction = 0.9
    """The same for an unconfirmed track, whose network output can jump after a small change in the pixels."""


class StageSettings(FrozenModel):
    """The settings of all optional stages. They affect boxes only with `recover` or `adaptive`."""

    confidence: ConfidenceSettings = Field(default_factory=ConfidenceSettings)
    redetection: RedetectionSettings = Field(default_factory=RedetectionSettings)
    adaptive: AdaptiveSettings = Field(default_factory=AdaptiveSettings)
