"""The schema of a bundle's manifest.json. Field names are stored keys, so renaming one needs a migration."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, ValidationInfo, field_validator, model_validator

from siamedge.runtime.bundle.settings import CropSide, FrozenModel, TrackingSettings
from siamedge.runtime.bundle.stages import STAGE1_FEATURES, STAGE2_FEATURES, StageSettings

FORMAT = 2
MANIFEST = "manifest.json"
PROBES = "probes.npz"
TEMPLATE_CROP = "template_crop"
SEARCH_CROP = "search_crop"
ONLINE_TEMPLATE_CROP = "online_template_crop"
"""A second uint8 input of the template graph, for a network with an online template."""
STATE_PREFIX, NEXT_PREFIX = "state_", "next_"
"""The template graph outputs the initial `state_N`. The search graph takes it, and outputs `next_state_N`."""
PEAK_WEIGHTS, PEAK_INDEX = "peak_weights", "peak"
"""A search graph with this input regresses the box only at argmax(score × weights), and outputs that cell's index."""
DEFAULT_MAX_DROP = 0.01
# The adaptive tracker, policy and precision together, may lose this many times the budget.
ADAPTIVE_FACTOR = 2
# Of normalized RMS error on the probes. A constant output has an error of at least 1.
MAX_INT8_TOLERANCE = 0.25

Backend = str
"""A name in the backend registry. A manifest may name backends that this installation does not have."""
PORTABLE = "any"
"""The `target` of the FP32 graphs that every backend without its own lowering runs."""
Precision = Literal["fp32", "fp16", "bf16", "int8"]
Verdict = Literal["pass", "regression", "undecided"]
# No separator and no leading dot, so that no path leaves the bundle.
FileName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$")]
TensorType = Literal["uint8", "int32", "int64", "bool", "float16", "float32"]
Shapes = dict[str, tuple[PositiveInt, ...]]


class FileEntry(FrozenModel):
    """The hash and the size of one file of the bundle."""

    sha256: str
    bytes: NonNegativeInt


class OpCounts(FrozenModel):
    """Parameters, and multiply-accumulates for one crop."""

    parameters: NonNegativeInt
    layer_macs: NonNegativeInt
    correlation_macs: NonNegativeInt
    attention_macs: NonNegativeInt

    @property
    def macs(self) -> int:
        return self.layer_macs + self.correlation_macs + self.attention_macs


class ModelEntry(FrozenModel):
    """The exported network."""

    name: str
    color: Literal["bgr", "rgb"]
    structure: dict[str, Any]
    checkpoint_sha256: str | None
    parameters: NonNegativeInt
    counts: dict[Literal["template", "search"], OpCounts]
    """Of the ONNX graphs before any rewrite, which is what papers report."""
    untrained: bool = False
    """Exported with `allow_untrained`. Such a bundle never passes verification."""
    default_settings: tuple[str, ...] = ()
    """The tracking settings of a custom network that neither its spec nor its graph determined."""


class GraphEntry(FrozenModel):
    """One graph file and its signature."""

    role: Literal["template", "search", "embedding"]
    """An embedding graph is a compressed or quantized template graph, which only the confidence stage runs."""
    crop_px: CropSide
    batch: Literal[1] = 1
    target: Backend = PORTABLE
    precision: Precision = "fp32"
    compressed: bool = False
    """Whether it approximates the search graph with fewer multiply-accumulates."""
    file: FileName
    weights: tuple[FileName, ...]
    inputs: Shapes
    outputs: Shapes
    dtypes: dict[str, TensorType] = Field(default_factory=dict)
    """The element type of each input and output. Where one is missing, a crop is uint8 and the rest are float32."""
    counts: OpCounts
    typed: bool = False
    """For TensorRT: the precision is in the graph (11), rather than in builder flags and `fp32_layers` (8.6, 10)."""
    fp32_layers: tuple[str, ...] = ()
    gathers: bool = False
    """For TensorRT: GridSample is replaced by gathers."""
    prefers_vnni: bool = False
    """For OpenVINO: the form that is faster on a CPU with VNNI, and slower on one without."""

    @property
    def crop_name(self) -> str:
        return SEARCH_CROP if self.role == "search" else TEMPLATE_CROP

    @property
    def score_map_size(self) -> int:
        """The side of a search graph's score map, in cells."""
        return self.inputs.get(PEAK_WEIGHTS, next(iter(self.outputs.values())))[-1]

    @property
    def state_outputs(self) -> dict[str, str]:
        """For each state input, the output that holds its value for the next frame."""
        return {name: NEXT_PREFIX + name for name in self.inputs if name.startswith(STATE_PREFIX)}

    def get_dtype(self, name: str) -> TensorType:
        """Return the element type of the input or output `name`."""
        return self.dtypes.get(name, "uint8" if name == self.crop_name else "float32")


class LayerSensitivity(FrozenModel):
    """The effect of running only these layers in INT8."""

    layers: tuple[str, ...]
    box_change: float
    """Mean of 1 − IoU with the FP32 box."""
    saved_ms: float
    """The time that INT8 saves in these layers, by the cost model."""


class VariantKey(FrozenModel):
    """What identifies a variant."""

    backend: Backend
    precision: Precision
    compressed: bool = False

    def __str__(self) -> str:
        return f"{self.backend}-{self.precision}{'-compressed' * self.compressed}"


class QuantizedVariant(FrozenModel):
    """An INT8 or compressed form of the search graph, which has its own outputs for the probes."""

    target: Backend
    precision: Precision = "int8"
    compressed: bool = False
    answers: FileName
    tolerance: PositiveFloat
    float_layers: tuple[str, ...]
    sensitivity: tuple[LayerSensitivity, ...]

    @property
    def key(self) -> VariantKey:
        return VariantKey(backend=self.target, precision=self.precision, compressed=self.compressed)


class AccuracyRecord(FrozenModel):
    """The comparison of a variant with the FP32 tracker."""

    choice: VariantKey
    adaptive: bool = False
    verdict: Verdict
    simulated: bool = False
    max_drop: float
    drop: float | None
    drop_bound: float | None
    agreement: float | None
    sequences: int
    hardware: str
    auc: float | None = None
    """The variant's absolute success AUC. None without ground truth."""
    step_count: NonNegativeInt | None = None
    """The number of frames in the planned segments."""


class WorkBudget(FrozenModel):
    """The counts that determine one target's calibration."""

    target: Backend
    seed: NonNegativeInt
    labeling_steps: PositiveInt
    """Frames tracked to label video that has only a first box."""
    sample_count: PositiveInt
    ranking_trials: PositiveInt
    """Groups of layers evaluated for the sensitivity ranking."""
    validation_steps: PositiveInt
    """Frames tracked for each candidate on the held-out video."""
    precision_trials: PositiveInt
    """Sets of float layers evaluated on those frames, at most."""
    policy_trials: PositiveInt
    """Adaptive policies evaluated before only those with the largest crop remain."""
    confidence_steps: PositiveInt
    compression_samples: NonNegativeInt = 0
    """Augmented samples that the compression is fitted on. 0 without compression."""


class CompressionTrial(FrozenModel):
    """One size of the search graph that calibration screened, in FP32."""

    target: Backend
    mac_fraction: PositiveFloat
    """Of the exact graph's multiply-accumulates."""
    iou_error: float
    """Mean of 1 − IoU with the exact graph's box, on held-out samples."""
    network_ms: float
    """For one crop, on the calibrating CPU."""
    is_selected: bool = False


class LatencyRecord(FrozenModel):
    """The measured latency of a variant's search graph."""

    choice: VariantKey
    threads: PositiveInt | None
    """The count that was fastest, or None for the engine's default."""
    network_ms: float
    hardware: str


class AdaptivePolicy(FrozenModel):
    """The calibrated conditions under which the adaptive tracker reduces its inference."""

    choice: VariantKey
    crop_px: CropSide
    min_confidence: Annotated[float, Field(ge=0, le=1)]
    """Below this first-stage confidence, the small crop's detection is rejected."""
    reach: Annotated[float, Field(gt=0, le=1)]
    """The maximum distance of the peak from its predicted position, as a fraction of the small map's half-width."""
    scale_period: Annotated[int, Field(ge=1, le=16)] = 1
    """While the size is constant, the outer scales run on one frame in this many."""
    doubt_period: Annotated[int, Field(ge=1, le=16)] = 1
    """While the track is unconfirmed, the full crop runs on one frame in this many."""
    coast_frames: Annotated[int, Field(ge=0, le=16)] = 0
    """The maximum number of consecutive frames that are skipped by NCC matching."""
    full_after_coast: bool = False
    """Whether the frame after skipped ones, which determines their change in size, uses the full crop."""
    distance_gains: tuple[PositiveFloat, PositiveFloat, PositiveFloat, PositiveFloat] | None = None
    """Factors for the small graph's left, top, right and bottom distances, which less context biases."""


class ConfidenceWeights(FrozenModel):
    """The weight of each feature in the two logistic classifiers of whether the box is on the target."""

    choice: VariantKey | None = None
    stage1: dict[str, float]
    stage2: dict[str, float]

    @field_validator("stage1", "stage2")
    @classmethod
    def _check_feature_names(cls, weights: dict[str, float], info: ValidationInfo) -> dict[str, float]:
        expected = set(STAGE1_FEATURES if info.field_name == "stage1" else STAGE2_FEATURES)
        if unknown := weights.keys() - expected:
            raise ValueError(f"unknown confidence features: {', '.join(sorted(unknown))}")
        if missing := expected - weights.keys():
            raise ValueError(f"missing confidence features: {', '.join(sorted(missing))}")
        return weights


class Manifest(FrozenModel):
    """The content of manifest.json, without its checksum."""

    format: Literal[2] = 2
    model: ModelEntry
    tracking: TrackingSettings
    stages: StageSettings = Field(default_factory=StageSettings)
    tools: dict[str, str]
    files: dict[FileName, FileEntry]
    graphs: tuple[GraphEntry, ...]
    variants: tuple[QuantizedVariant, ...] = ()
    measurements: tuple[AccuracyRecord, ...] = ()
    timings: tuple[LatencyRecord, ...] = ()
    policies: tuple[AdaptivePolicy, ...] = ()
    confidence: tuple[ConfidenceWeights, ...] = ()
    calibrated_on: tuple[str, ...] = ()
    """The fingerprints of every sequence that calibration used."""
    work_budgets: tuple[WorkBudget, ...] = ()
    compression_trials: tuple[CompressionTrial, ...] = ()

    @property
    def max_drop(self) -> float:
        """The bundle's accuracy budget: the strictest that a target was calibrated for, or else the default."""
        return min((record.max_drop for record in self.measurements if not record.adaptive), default=DEFAULT_MAX_DROP)

    def get_accuracy_record(self, variant_key: VariantKey, adaptive: bool = False) -> AccuracyRecord | None:
        """Return the stored record of the variant, with or without its adaptive policy, or None."""
        records = (record for record in self.measurements if record.choice == variant_key)
        return next((record for record in records if record.adaptive == adaptive), None)

    @model_validator(mode="after")
    def _check_consistency(self) -> "Manifest":
        used = {PROBES, *(variant.answers for variant in self.variants)}
        used |= {name for graph in self.graphs for name in (graph.file, *graph.weights)}
        if unlisted := used - self.files.keys():
            raise ValueError(f"no hash for {', '.join(sorted(unlisted))}")
        present = {(graph.role, graph.crop_px) for graph in self.graphs if graph.target == PORTABLE}
        if not {("template", self.tracking.template_px), ("search", self.tracking.search_px)} <= present:
            raise ValueError("no FP32 graphs for the tracker's crop sizes")
        for graph in self.graphs:
            if graph.role == "template" and (ONLINE_TEMPLATE_CROP in graph.inputs) != self.tracking.has_online_template:
                raise ValueError(
                    f"online_template_interval must be set if and only if {graph.file} takes {ONLINE_TEMPLATE_CROP}"
                )
            for name, output in graph.state_outputs.items():
                if graph.outputs.get(output) != graph.inputs[name]:
                    raise ValueError(f"{graph.file} has no output {output} with the shape of its input {name}")
            maps = {name: shape for name, shape in graph.outputs.items() if name not in graph.state_outputs.values()}
            channels = {name: shape[1] for name, shape in maps.items() if len(shape) == 4}
            if graph.role == "search" and channels != self.tracking.get_output_channels():
                raise ValueError(
                    f"{graph.file} does not have the outputs that the {self.tracking.decoder} decoder reads"
                )
        return self
