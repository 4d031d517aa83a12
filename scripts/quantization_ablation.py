"""Measure the INT8 error that channel equalization and GPTQ remove, and the CPU time of Winograd's transform."""

import io
import logging
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, redirect_stdout
from pathlib import Path
from unittest import mock

import nncf
import numpy as np
import onnx_ir as ir
from common import create_parser, print_table

from siamedge.calibration import samples
from siamedge.calibration.quantizers import nncf_quantizer, qdq_quantizer
from siamedge.calibration.quantizers.linear_layers import convert_linear_layers
from siamedge.data.datasets import read_sequences
from siamedge.data.labeling import propose_other_targets
from siamedge.evaluation.holdout import split_holdout
from siamedge.export.graph.builder import GraphBuilder, canonicalize_graph
from siamedge.export.graph.queries import find_nodes
from siamedge.export.passes.winograd import ApplyWinogradPass
from siamedge.runtime import Bundle, RunOptions
from siamedge.runtime.engines import CompiledGraph
from siamedge.runtime.engines.openvino import get_openvino_core
from siamedge.runtime.inference.selection import VariantSelector
from siamedge.runtime.system.hardware import get_cpu_name

QUANTIZERS = {
    "openvino": (nncf_quantizer, nncf_quantizer.NNCFQuantizer),
    "onnxruntime": (qdq_quantizer, qdq_quantizer.OnnxRuntimeQuantizer),
    "tensorrt": (qdq_quantizer, qdq_quantizer.TensorRTQuantizer),
}
DISABLED_FUNCTIONS = {
    "Both steps": (),
    "No equalization": ("equalize_channels",),
    "No GPTQ": ("compute_input_moments",),
}
# The input of the dual-attention SiamFC's fourth convolution at 255 px.
WIDE_LAYER_INPUT = (1, 384, 53, 53)
TIMING_ROUNDS = 40
FORMS = DIRECT, PRODUCTS, CONVOLUTIONS = "direct", "Winograd, matrix products", "Winograd, 1×1 convolutions"


def compute_outputs(graph: CompiledGraph, held_out: list[samples.CalibrationSample]) -> dict[str, np.ndarray]:
    """Return each output of `graph`, stacked over the first crop of each sample."""
    results = []
    with closing(graph.create_session()) as session:
        for sample in held_out:
            session.bind_template_features(sample.template)
            session.crops[:] = sample.crops[:1]
            results.append({name: array.copy() for name, array in session.run().items()})
    return {name: np.stack([result[name] for result in results]) for name in results[0]}


def measure_errors(
    path: Path, data: Path, targets: list[str], range_count: int, sample_count: int
) -> Iterator[list[str]]:
    """Yield two rows for each target, with all layers in INT8: the IoU error and the relative output error."""
    bundle = Bundle(path)
    entry = bundle.get_fp32_graph_entry("search")
    network = VariantSelector(bundle, RunOptions("openvino", "fp32", threads=1)).load_best_network()
    range_sequences, held_out_sequences = split_holdout(read_sequences(data), "calibration")
    range_sequences += propose_other_targets(range_sequences)
    range_samples = samples.collect_samples(network, range_sequences, range_count)
    held_out = samples.collect_samples(network, propose_other_targets(held_out_sequences), sample_count)
    expected = compute_outputs(network.search, held_out)
    for target in targets:
        (module, quantizer_class), iou_errors, output_errors = QUANTIZERS[target], [], []
        for function_names in DISABLED_FUNCTIONS.values():
            with ExitStack() as stack:
                for name in function_names:
                    stack.enter_context(mock.patch.object(module, name, return_value={}))
                quantizer = quantizer_class(bundle, entry, range_samples, network.engine)
            graph = quantizer.compile_graph(quantizer.layers)
            iou_errors.append([samples.compute_iou_error(graph, network.decoder, [sample]) for sample in held_out])
            outputs = compute_outputs(graph, held_out)
            output_errors.append(
                np.mean([np.std(outputs[name] - fp32) / fp32.std() for name, fp32 in expected.items()])
            )
        changes = np.subtract(iou_errors[1:], iou_errors[0])
        cells = [f"{row.mean():+.4f} ± {row.std(ddof=1) / np.sqrt(len(row)):.4f}" for row in changes]
        labels = [path.name, target, str(len(held_out))]
        yield [*labels, "IoU", f"{np.mean(iou_errors[0]):.4f}", *cells]
        yield [*labels, "output", *(f"{error:.4f}" for error in output_errors)]


def compile_wide_layer(form: str, image: np.ndarray) -> object:
    """Return an inference request for one INT8 3×3 convolution and its ReLU, on one thread."""
    source = ir.val("input", ir.DataType.FLOAT, image.shape)
    model = ir.Model(ir.Graph([source], [], nodes=[], opset_imports={"": 18}, name="layer"), ir_version=8)
    builder, channel_count = GraphBuilder(model, "layer"), image.shape[1]
    weights = np.random.default_rng(0).normal(size=(channel_count, channel_count, 3, 3)).astype(np.float32)
    model.graph.outputs.append(builder.add_node("Relu", builder.add_node("Conv", source, weights)))
    canonicalize_graph(model)
    if form != DIRECT:
        ApplyWinogradPass()(model)
    if form == CONVOLUTIONS:
        convert_linear_layers(model, [node.name for node in find_nodes(model, "MatMul")])
    nncf.nncf_logger.setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as directory, redirect_stdout(io.StringIO()):
        quantized = nncf.quantize(
            nncf_quantizer._convert_to_openvino(model, Path(directory) / "layer.onnx"),
            nncf.Dataset([image]),
            subset_size=1,
            ignored_scope=nncf_quantizer.IgnoredScope(types=["Add", "Subtract", "Concat"], validate=False),
        )
        config = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
        request = get_openvino_core().compile_model(quantized, "CPU", config).create_infer_request()
    request.infer(image)
    return request


def time_wide_layer() -> list[list[str]]:
    """Return rows with the process CPU time of the direct and Winograd forms, interleaved."""
    image = np.random.default_rng(0).random(WIDE_LAYER_INPUT, np.float32)
    requests = {form: compile_wide_layer(form, image) for form in FORMS}
    times_ms = {name: [] for name in requests}
    for _ in range(TIMING_ROUNDS):
        for name, request in requests.items():
            start = time.process_time()
            request.infer(share_outputs=True)
            times_ms[name].append(1e3 * (time.process_time() - start))
    return [[name, *(f"{ms:.1f}" for ms in np.percentile(times, (10, 50, 90)))] for name, times in times_ms.items()]


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("data", type=Path, help="calibration sequences")
    parser.add_argument("bundles", type=Path, nargs="*", help="FP32 bundles; with none, time Winograd's transform")
    parser.add_argument("--targets", nargs="+", choices=QUANTIZERS, default=list(QUANTIZERS))
    parser.add_argument("--range-samples", type=int, default=128, help="sample count for activation ranges")
    parser.add_argument("--samples", type=int, default=64, help="held-out sample count")
    arguments = parser.parse_args()
    print(get_cpu_name())
    if not arguments.bundles:
        print_table(("Form", "p10 ms", "p50 ms", "p90 ms"), time_wide_layer())
    for path in arguments.bundles:
        rows = measure_errors(path, arguments.data, arguments.targets, arguments.range_samples, arguments.samples)
        print_table(("Bundle", "Target", "Samples", "Error", *DISABLED_FUNCTIONS), rows)


if __name__ == "__main__":
    main()
