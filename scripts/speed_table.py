"""Time a bundle's whole update() beside the stock route's network alone, as ratios of the mean and of p99.

The rows are what `auto` selects on OpenVINO without compression, with it, and with --adaptive too. Stock is the faster
of OpenVINO's defaults and nncf.quantize, on the same threads. Set ONEDNN_MAX_CPU_ISA=AVX2 to imitate an older CPU.
"""

from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from common import create_parser, print_table

from siamedge import Bundle, RunOptions, bench
from siamedge.export.frontends.sources import load_export_source
from siamedge.pipeline.stock import create_onnx_stock_jobs, create_openvino_stock_jobs
from siamedge.runtime.errors import EngineError
from siamedge.runtime.inference.selection import VariantSelector

ROWS = {
    "exact": {"compressed": False},
    "compressed": {"compressed": True},
    "compressed, adaptive": {"compressed": True, "adaptive": True},
}
HEADERS = ("Row", "Variant", "Mean ms", "p99 ms", "Network ms", "To stock", "To stock, p99", "To PyTorch")


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("bundle", type=Bundle)
    parser.add_argument("source", type=Path, help="the checkpoint or the ONNX file that was exported")
    parser.add_argument("--spec", help="the preset or the spec of an ONNX file")
    parser.add_argument("--float-correlation", action="store_true", help="keep it out of stock INT8, as FEAR needs")
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--seconds", type=float, default=5, help="the time to give each variant")
    arguments = parser.parse_args()
    bundle, threads = arguments.bundle, arguments.threads
    source, options = load_export_source(arguments.source, spec=arguments.spec), RunOptions("openvino", threads=threads)
    if source.model:
        jobs = create_openvino_stock_jobs(source.model, threads)
    else:
        unsplit = source.build_unsplit_graph(bundle.manifest.tracking.search_px)
        jobs = create_onnx_stock_jobs(unsplit, threads, float_correlation=arguments.float_correlation)
    result = bench(
        bundle, arguments.data, options, model=source.model, others=jobs, seconds=arguments.seconds, details=False
    )
    profiles = {row.variant: row for row in result.rows}
    stock_name, stock = min(result.others.items(), key=lambda item: item[1].mean)
    rows = [("stock", stock_name, f"{stock.mean:.2f}", f"{stock.p99:.2f}")]
    for name, changes in ROWS.items():
        with (
            suppress(EngineError),
            closing(VariantSelector(bundle, replace(options, **changes)).load_best_network()) as network,
        ):
            profile = profiles[network.label]
            ours, pytorch = profile.update, profiles.get("pytorch")
            values = [ours.mean, ours.p99, profile.network_ms, stock.mean / ours.mean, stock.p99 / ours.p99]
            values += [pytorch.update.mean / ours.mean] if pytorch else []
            rows.append((name, network.label, *(f"{value:.2f}" for value in values)))
    print(f"{bundle.path.name} on {result.cpu}, with threads={threads}")
    print_table(HEADERS, [row + ("",) * (len(HEADERS) - len(row)) for row in rows])
    print_table(
        ("Variant", "Mean ms", "p99 ms"),
        [(k, f"{v.update.mean:.2f}", f"{v.update.p99:.2f}") for k, v in profiles.items()],
    )


if __name__ == "__main__":
    main()
