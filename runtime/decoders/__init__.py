"""From a network's outputs to the target's next box: one module for each head, and their registry."""

from typing import NamedTuple

from siamedge.runtime.bundle import settings as built_in
from siamedge.runtime.bundle.settings import DecoderSettings
from siamedge.runtime.decoders.base import DecodedBox, Decoder, Maps
from siamedge.runtime.registry import Registry, resolve_reference

__all__ = ["DECODERS", "DecodedBox", "Decoder", "DecoderSettings", "DecoderSpec", "Maps", "create_decoder"]


class DecoderSpec(NamedTuple):
    """An entry of `DECODERS`. Its name is the `decoder` key of a spec."""

    settings: type[DecoderSettings]
    decoder: type[Decoder] | str
    """The class, or "module:class"."""


DECODERS = Registry(
    "decoder",
    {
        "response": DecoderSpec(built_in.ResponseSettings, f"{__name__}.response:ResponseDecoder"),
        "points": DecoderSpec(built_in.PointsSettings, f"{__name__}.points:PointsDecoder"),
        "centerness": DecoderSpec(built_in.CenternessSettings, f"{__name__}.centerness:CenternessDecoder"),
        "anchors": DecoderSpec(built_in.AnchorsSettings, f"{__name__}.anchors:AnchorsDecoder"),
        "center": DecoderSpec(built_in.CenterSettings, f"{__name__}.center:CenterDecoder"),
        "box": DecoderSpec(built_in.BoxSettings, f"{__name__}.box:BoxDecoder"),
    },
)


def create_decoder(settings: DecoderSettings, score_map_size: int) -> Decoder:
    """Return the decoder that `settings` name, for maps of `score_map_size` cells a side."""
    decoder: Decoder = resolve_reference(DECODERS.get_required(settings.decoder).decoder)(settings, score_map_size)
    return decoder
