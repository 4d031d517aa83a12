"""One module for each dataset format, and their registry."""

from siamedge.data.formats.base import DatasetFormat, DatasetLocation, ScoringConventions
from siamedge.data.formats.cvat import CvatFormat
from siamedge.data.formats.directory import DirectoryFormat
from siamedge.data.formats.got10k import Got10kFormat
from siamedge.data.formats.lasot import LasotFormat
from siamedge.data.formats.mot import CvatMotFormat, MotFormat
from siamedge.data.formats.otb import OtbFormat
from siamedge.data.formats.tc128 import Tc128Format
from siamedge.data.formats.trackingnet import TrackingNetFormat
from siamedge.data.formats.uav123 import Uav123Format
from siamedge.data.formats.vot import EAO_RANGES, VotFormat
from siamedge.data.sequence import DEFAULT_FORMAT
from siamedge.runtime.registry import Registry

__all__ = ["DATASET_FORMATS", "DatasetFormat", "DatasetLocation", "ScoringConventions"]

# Of several formats that match a location, the one that was registered last reads it.
DATASET_FORMATS: Registry[DatasetFormat] = Registry(
    "dataset format",
    {
        DEFAULT_FORMAT: DirectoryFormat(),
        "vot": VotFormat(),
        **{f"vot{year}": VotFormat(year) for year in EAO_RANGES},
        "got10k": Got10kFormat(),
        "lasot": LasotFormat(),
        "otb": OtbFormat(),
        "uav123": Uav123Format(),
        "tc128": Tc128Format(),
        "trackingnet": TrackingNetFormat(),
        "cvat": CvatFormat(),
        "mot": MotFormat(),
        "cvat-mot": CvatMotFormat(),
    },
)
