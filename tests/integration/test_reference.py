"""The seven reference checkpoints, against their published code's outputs and tracks."""

from contextlib import closing

import numpy as np
import onnx_ir as ir
import pytest
from helpers import CHECKPOINTS, compute_relative_error, count_published_steps

from siamedge.benchmarks.profiling.pytorch import count_macs
from siamedge.export.graph.queries import find_search_dependent_values
from siamedge.models.engine import create_torch_network
from siamedge.models.registry import load_model
from siamedge.runtime.inference.selection import VariantSelector
from siamedge.runtime.options import RunOptions
from siamedge.runtime.tracking.track import Track

SEQUENCES = ("Crossing", "bag")
# Engines share the crops and the decoder, and so do SiamCAR and SiamDCFF. So slow networks replay fewer tracks.
SLOW_NETWORK_SEQUENCES = {
    "siamfc_attention": {"openvino": SEQUENCES},
    "siamcar": {"openvino": SEQUENCES[:1]},
    "siamdcff": {"openvino": SEQUENCES[1:]},
}


@pytest.mark.parametrize("engine", ["pytorch", "onnxruntime", "openvino"])
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_outputs_and_tracks_match_the_published_code(name, engine, shared, checkpoint, exported):
    if engine == "pytorch":
        network = create_torch_network(load_model(checkpoint(name)))
    else:
        network = VariantSelector(exported(name), RunOptions(engine, "fp32")).load_best_network()
    expected = np.load(shared / "expected" / "outputs.npz")
    with closing(network), closing(network.search.create_session()) as session:
        session.bind_template_features(network.encode_template(expected["template_bgr"]))
        session.crops[0] = expected["search_bgr"]
        for output, array in session.run().items():
            assert compute_relative_error(array, expected[f"{name}/{output}"]) < 1e-4
        for sequence in SLOW_NETWORK_SEQUENCES[name].get(engine, ()) if name in SLOW_NETWORK_SEQUENCES else SEQUENCES:
            assert count_published_steps(shared, name, sequence, Track(network)) >= 38


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_all_template_work_is_in_the_template_graph(name, exported):
    search = ir.load(exported(name).path / "search.onnx")
    search_dependent_values = find_search_dependent_values(search)
    assert [node.name for node in search.graph if node.outputs[0] not in search_dependent_values] == []


@pytest.mark.parametrize(
    ("name", "parameters", "template", "search"),
    [
        ("siamfc_attention", 3_273_766, 1282, 8915),
        ("siamcar", 51_384_903, 10652, 48566),
        ("siamdcff", 65_562_439, 10652, 57419),
    ],
)
def test_parameter_and_mac_counts_match_the_reference(name, parameters, template, search, checkpoint, exported):
    model = exported(name).manifest.model
    counts = model.counts["search"]
    assert model.parameters == parameters
    assert round(model.counts["template"].macs / 1e6) == template
    assert round((counts.macs - counts.attention_macs) / 1e6) == search
    pytorch_macs = count_macs(load_model(checkpoint(name)))
    assert pytorch_macs == pytest.approx({role: counts.macs for role, counts in model.counts.items()}, rel=0.01)


def test_graphs_share_their_weights(exported):
    files = exported("siamdcff").manifest.files
    assert sum(entry.bytes for entry in files.values()) < 4.1 * 65_562_439
