"""Benchmarking a bundle next to the PyTorch model and the stock export that it replaces."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from siamedge.benchmarks.bench import BenchmarkResult, bench
from siamedge.runtime.bundle.reader import Bundle, open_bundle
from siamedge.runtime.errors import InputError
from siamedge.runtime.options import RunOptions


def bench_with_baselines(
    bundle: Bundle | str | Path,
    options: RunOptions,
    *,
    checkpoint: Path | None = None,
    model: str | None = None,
    stock: bool = False,
    **bench_arguments: Any,
) -> BenchmarkResult:
    """Run `bench`, interleaved with the requested baselines. PyTorch is imported only if `checkpoint` is given.

    Args:
        bundle: The bundle, or its path.
        options: The variants to time, and how to run them.
        checkpoint: The checkpoint that `bundle` was exported from, to time in PyTorch.
        model: The "package.module:factory" of a custom network.
        stock: Whether to time the stock export of `checkpoint` too.
        **bench_arguments: Passed to `bench`.

    Raises:
        InputError: If `stock` is set without `checkpoint`, or as `bench` does.
    """
    if stock and not checkpoint:
        raise InputError("stock=True needs `checkpoint`.")
    bundle, original_model, stock_jobs = open_bundle(bundle), None, None
    with ExitStack() as stack:
        if checkpoint:
            from siamedge.models.original import load_original_model

            original_model = load_original_model(bundle.manifest, checkpoint, model)
            if stock:
                from siamedge.pipeline.stock import open_stock_jobs

                stock_jobs = stack.enter_context(open_stock_jobs(original_model, bundle, options))
        return bench(bundle, options=options, model=original_model, others=stock_jobs, **bench_arguments)
