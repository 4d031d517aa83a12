"""The tables of a benchmark."""

from typing import TYPE_CHECKING

from siamedge.cli.formatting import print_line, print_table

if TYPE_CHECKING:
    from siamedge.benchmarks.bench import BenchmarkResult


def print_benchmark(benchmark: "BenchmarkResult") -> None:
    """Print the latencies, footprints and operation counts in `benchmark`, and the conditions of measurement."""
    _print_latencies(benchmark)
    _print_stage_times(benchmark)
    _print_footprints(benchmark)
    _print_op_counts(benchmark)
    for row in benchmark.rows:
        if not row.variant.endswith("adaptive"):
            print_table(
                (f"Slowest layers of {row.variant}", "Kind", "Ran in", "ms"),
                ((layer.name[-60:], layer.kind, layer.precision, layer.ms) for layer in row.slowest_layers),
            )
    print_line(f"{benchmark.parameters:,} parameters; search crops for each frame: {benchmark.crops_per_frame}")
    print_line("; ".join(dict.fromkeys([benchmark.cpu, *(row.hardware for row in benchmark.rows)])))
    if benchmark.power_mode:
        print_line(f"Power mode: {benchmark.power_mode}")
    print_line(", ".join(f"{name} {version}" for name, version in benchmark.versions.items()))


def _print_latencies(benchmark: "BenchmarkResult") -> None:
    rows, others = benchmark.rows, benchmark.others
    torch_ms = next((row.update.mean for row in rows if row.variant.startswith("pytorch")), None)
    stock_ms = min((latency.mean for latency in others.values()), default=None)

    def format_speedups(ms: float) -> list[str]:
        return [f"{baseline / ms:.2f}×" for baseline in (torch_ms, stock_ms) if baseline]

    columns = [name for name, baseline in (("To PyTorch", torch_ms), ("To stock", stock_ms)) if baseline]
    latencies = {row.variant + " (auto)" * (row.variant == benchmark.auto): row.update for row in rows}
    latencies |= {f"{name}, network alone": latency for name, latency in others.items()}
    print_table(
        ("update(), ms", "Mean", "p50", "p95", "p99", "FPS", *columns),
        (
            (
                name,
                latency.mean,
                latency.p50,
                latency.p95,
                latency.p99,
                f"{latency.fps:.1f}",
                *format_speedups(latency.mean),
            )
            for name, latency in latencies.items()
        ),
        digits=2,
    )


def _print_stage_times(benchmark: "BenchmarkResult") -> None:
    rows = benchmark.rows
    print_table(
        ("Parts, ms", "Crop", "Network", "Decode", "init", "Full graph", "No graph", "Threads"),
        (
            (
                row.variant,
                row.crop_ms,
                row.network_ms,
                row.decode_ms,
                row.init_ms,
                f"{row.full_graph_share:.0%}",
                f"{row.coasted_share:.0%}",
                row.threads or "default",
            )
            for row in rows
        ),
        digits=2,
    )


def _print_footprints(benchmark: "BenchmarkResult") -> None:
    rows = benchmark.rows
    print_table(
        ("Footprint", "Load ms", "Peak MB", "Files MB", "INT8 MACs", "mJ a frame"),
        (
            (
                row.variant,
                row.load_ms,
                row.peak_mb,
                row.file_mb,
                None if row.int8_share is None else f"{row.int8_share:.0%}",
                row.joules and row.joules * 1e3,
            )
            for row in rows
            if row.load_ms
        ),
        digits=1,
    )


def _print_op_counts(benchmark: "BenchmarkResult") -> None:
    pytorch_macs = benchmark.pytorch_macs or {}
    print_table(
        ("One crop", "Parameters", "Layer MMAC", "Correlation", "Attention", "All", "PyTorch's counter"),
        (
            (
                name,
                f"{op_counts.parameters:,}",
                *(
                    macs and macs / 1e6
                    for macs in (
                        op_counts.layer_macs,
                        op_counts.correlation_macs,
                        op_counts.attention_macs,
                        op_counts.macs,
                        pytorch_macs.get(name.removesuffix(" as traced")),
                    )
                ),
            )
            for name, op_counts in benchmark.counts.items()
        ),
        digits=1,
    )
