"""Run every check that needs a GPU, on bundles that were exported or calibrated with --target tensorrt.

It needs only the device's install. Beside NAME.bundle it uses these files where they exist: NAME.runs.json from
`verify --record`, as the FP32 reference; NAME.stock.onnx from --write-stock; and NAME.pth, to time PyTorch.
Each task runs in its own process, so a crash fails only that task. Builds run in parallel, and timings one at a time.
"""

import json
import logging
import os
import subprocess
import sys
import threading
import time
from argparse import SUPPRESS, Namespace
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import cycle
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

import numpy as np
from common import create_parser

from siamedge.benchmarks.bench import LatencyStats, bench
from siamedge.benchmarks.profiling.clip import load_clips
from siamedge.benchmarks.verify import verify
from siamedge.data.synthetic import SyntheticSequence
from siamedge.runtime import Bundle, MultiTracker, RunOptions
from siamedge.runtime.boxes import compute_iou
from siamedge.runtime.bundle.manifest import PROBES
from siamedge.runtime.inference.cache import Cache
from siamedge.runtime.inference.probes import run_probes
from siamedge.runtime.inference.selection import VariantSelector
from siamedge.runtime.timing import time_interleaved
from siamedge.runtime.tracking.track import Track

MAX_FP16_ERROR = 5e-3
MIN_AGREEMENT = {"fp16": 0.98, "int8": 0.96}
MIN_INT8_FRACTION = 0.8
# The fraction of --minutes after which unfinished builds are stopped, so that the others are still timed.
BUILD_FRACTION = 0.8
RESULT_PREFIX = "RESULT "
Result = tuple[str, Any, bool]


def open_tensorrt(path: Path) -> Any:
    return VariantSelector(Bundle(path), RunOptions("tensorrt")).create_engine("tensorrt")


def check_operators(path: Path, arguments: Namespace) -> Iterator[Result]:
    from siamedge.runtime.engines.tensorrt.self_test import run_self_test

    for result in run_self_test():
        yield result.name, result.error or f"{result.seconds:.1f} s", result.error is None


def check_variant(path: Path, arguments: Namespace, precision: str) -> Iterator[Result]:
    bundle, options, started = Bundle(path), RunOptions("tensorrt", precision), time.monotonic()
    probes = bundle.load_arrays(PROBES)
    with closing(VariantSelector(bundle, options).load_best_network()) as network:
        yield f"seconds to build and load {network.entries[1].file}", time.monotonic() - started, True
        layers = network.search.profile(probes["search"][0], network.encode_template(probes["template"][0]), 10)
        profile_path = arguments.output / f"{path.stem}-{precision}-layers.json"
        profile_path.write_text(json.dumps([layer._asdict() for layer in layers], indent=1))
        if precision == "fp16":
            outputs = run_probes(network.template, [network.search], probes)
            for key, array in outputs.items():
                error = float(np.abs(array - probes[key]).max() / np.abs(probes[key]).max())
                yield f"error of output {key}", error, error < MAX_FP16_ERROR
        else:
            convolutions = [layer for layer in layers if "conv" in layer.kind.lower()]
            int8 = [layer for layer in convolutions if layer.precision == "int8"]
            fraction = sum(layer.ms for layer in int8) / sum(layer.ms for layer in convolutions)
            name = f"fraction of convolution time in INT8 ({len(int8)} of {len(convolutions)} layers)"
            yield name, fraction, fraction >= MIN_INT8_FRACTION

    reference = path.with_suffix(".runs.json")
    result = verify(bundle, arguments.data, options, reference=reference if reference.exists() else None, max_minutes=1)
    agreement = result.comparison.agreement
    yield f"step agreement over {result.comparison.steps} steps", agreement, agreement >= MIN_AGREEMENT[precision]
    yield "verify", " ".join(result.format_summary().split()), result.verdict != "regression"

    scene = SyntheticSequence(20)
    with MultiTracker(bundle, backend="tensorrt", precision=precision) as tracker:
        for _ in range(2):
            tracker.add(scene.render_frame(0), scene.boxes[0])
        overlap = float(min(compute_iou(*(result.box for result in tracker.update(frame).values())) for frame in scene))
    yield "IoU of two targets with one box", overlap, overlap > 0.99


def build_stock_engine(path: Path, arguments: Namespace) -> Iterator[Result]:
    from siamedge.benchmarks.profiling.stock_tensorrt import build_stock_plan

    started = time.monotonic()
    build_stock_plan(path.with_suffix(".stock.onnx"), open_tensorrt(path))
    yield "seconds to build", time.monotonic() - started, True


def time_variants(path: Path, arguments: Namespace) -> Iterator[Result]:
    from siamedge.benchmarks.profiling.stock_tensorrt import open_stock_jobs

    precision = "auto" if len(arguments.built & MIN_AGREEMENT.keys()) > 1 else min(arguments.built)
    with ExitStack() as stack:
        stock_path = path.with_suffix(".stock.onnx")
        jobs = (
            stack.enter_context(open_stock_jobs(stock_path, open_tensorrt(path))) if "stock" in arguments.built else {}
        )
        options = RunOptions("tensorrt", precision, build=False)
        result = bench(path, arguments.data, options, others=jobs, seconds=arguments.seconds, details=False)
    for row in result.rows:
        parts = {"crop": row.crop_ms, "network": row.network_ms, "decode": row.decode_ms}
        yield f"ms for update() with {row.variant}", row.update.model_dump() | parts, True
    for name, latency in result.others.items():
        yield f"ms for {name}", latency.model_dump(), True
    yield "median ms for a MultiTracker, by target count", time_targets(path, precision, arguments.seconds), True


def time_targets(path: Path, precision: str, seconds: float) -> dict[int, float]:
    scene, jobs = SyntheticSequence(20), {}
    frames = list(scene)
    with ExitStack() as stack:
        for count in (1, 16):
            tracker = stack.enter_context(MultiTracker(path, backend="tensorrt", precision=precision, build=False))
            for _ in range(count):
                tracker.add(frames[0], scene.boxes[0])
            jobs[count] = map(tracker.update, cycle(frames + frames[::-1])).__next__
        return {count: float(np.median(times)) for count, times in time_interleaved(jobs, seconds).items()}


def time_pytorch(path: Path, arguments: Namespace) -> Iterator[Result]:
    from siamedge.benchmarks.profiling.pytorch import create_reference_network
    from siamedge.models.original import load_original_model

    network = create_reference_network(
        load_original_model(Bundle(path).manifest, path.with_suffix(".pth")), None, on_gpu=True
    )
    count, loaded_clips = load_clips(arguments.data, None)
    times = [
        time_interleaved({0: clip.create_update_job(Track(network))}, arguments.seconds / count)[0]
        for clip in loaded_clips
    ]
    yield f"ms for update() with {network.label}", LatencyStats.from_clip_times(times).model_dump(), True


TASKS = {
    "self-test": check_operators,
    "fp16": lambda path, arguments: check_variant(path, arguments, "fp16"),
    "int8": lambda path, arguments: check_variant(path, arguments, "int8"),
    "stock": build_stock_engine,
    "timing": time_variants,
    "pytorch": time_pytorch,
}


class TaskRunner:
    """Runs tasks in child processes, prints their results as they come, and keeps summary.json up to date."""

    def __init__(self, arguments: Namespace, device: dict[str, str]) -> None:
        self._arguments, self._device, self._lock = arguments, device, threading.Lock()
        self._started = time.monotonic()
        self.results: list[dict[str, Any]] = []

    def run_task(self, task: str, path: Path, built: set[str] | None = None) -> None:
        arguments = self._arguments
        limit = 60 * arguments.minutes * (BUILD_FRACTION if built is None else 1)
        command = [arguments.pytorch_python if task == "pytorch" else sys.executable, __file__, arguments.data, path]
        command += ["--task", task, "--output", arguments.output, "--seconds", str(arguments.seconds)]
        command += [f"--built={name}" for name in built or ()]
        log_path = arguments.output / f"{path.stem}-{task}.log"
        with (
            log_path.open("w") as log_file,
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log_file, text=True) as process,
        ):
            timer = threading.Timer(limit - (time.monotonic() - self._started), process.kill)
            timer.start()
            for line in process.stdout or ():
                if line.startswith(RESULT_PREFIX):
                    self._record(task, path, *json.loads(line.removeprefix(RESULT_PREFIX)))
            timer.cancel()
        if process.returncode:
            last_line = log_path.read_text().strip().rpartition("\n")[2]
            self._record(task, path, f"exit status {process.returncode}", last_line, False)

    def list_built(self, path: Path) -> set[str]:
        results = (result for result in self.results if result["bundle"] == path.stem)
        return {result["task"] for result in results if result["name"].startswith("seconds to build")}

    def _record(self, task: str, path: Path, name: str, value: Any, passed: bool) -> None:
        seconds = round(time.monotonic() - self._started)
        text = json.dumps(json.loads(json.dumps(value), parse_float=lambda number: float(f"{float(number):.4g}")))
        with self._lock:
            self.results.append({"bundle": path.stem, "task": task, "name": name, "value": value, "passed": passed})
            print(f"{seconds:4d} s {'ok  ' if passed else 'FAIL'} {path.stem} {task}: {name}: {text}", flush=True)
            summary = self._device | {"seconds": seconds, "results": self.results}
            (self._arguments.output / "summary.json").write_text(json.dumps(summary, indent=1))


def run_checks(arguments: Namespace) -> int:
    arguments.output.mkdir(parents=True, exist_ok=True)
    os.environ.setdefault("SIAMEDGE_CACHE_DIR", str(arguments.output / "cache"))
    engine, paths = open_tensorrt(arguments.bundles[0]), arguments.bundles
    print(f"TensorRT {engine.version} on {engine.hardware}", flush=True)
    runner = TaskRunner(arguments, {"tensorrt": engine.version, "hardware": engine.hardware})
    builds = [("self-test", Path("operators"))]
    for path in paths:
        precisions = {entry.precision for entry in Bundle(path).manifest.graphs if entry.target == "tensorrt"}
        builds += [(name, path) for name in MIN_AGREEMENT if name in precisions]
        builds += [("stock", path)] * path.with_suffix(".stock.onnx").exists()
    parameter_count = max(Bundle(path).manifest.model.parameters for path in paths)
    with ThreadPool(engine.count_parallel_builds(parameter_count)) as pool:
        pool.starmap(runner.run_task, builds, 1)
    for path in paths:
        if (built := runner.list_built(path)) & MIN_AGREEMENT.keys():
            runner.run_task("timing", path, built)
    for path in paths:
        if path.with_suffix(".pth").exists():
            runner.run_task("pytorch", path, set())
    cache = Cache()
    builder_logs = (cache.read(file.name) or b"" for file in sorted(cache.directory.glob("*.log")))
    (arguments.output / "builder.log").write_bytes(b"\n".join(builder_logs))
    return int(not all(result["passed"] for result in runner.results))


def write_stock_graph(path: Path, typed: bool) -> None:
    from siamedge.models.original import load_original_model
    from siamedge.pipeline.stock import export_stock_graph

    model = load_original_model(Bundle(path).manifest, path.with_suffix(".pth"))
    export_stock_graph(model, path.with_suffix(".stock.onnx"), typed=typed)


def main() -> int:
    options = create_parser(__doc__)
    options.add_argument("data", type=Path, help="sequences that the bundles were not calibrated on")
    options.add_argument("bundles", type=Path, nargs="+")
    options.add_argument("--output", type=Path, default=Path("gpu-check"), help="for logs, profiles and summary.json")
    options.add_argument("--minutes", type=float, default=12, help="the time limit for everything")
    options.add_argument("--seconds", type=float, default=2, help="the time to give each variant's timing")
    options.add_argument("--pytorch-python", default=sys.executable, help="an interpreter that has PyTorch")
    options.add_argument(
        "--write-stock", choices=["flags", "typed"], help="only write NAME.stock.onnx; typed is for 11"
    )
    options.add_argument("--rehearse", action="store_true", help="use the tests' doubles of CUDA and TensorRT")
    options.add_argument("--task", choices=list(TASKS), help=SUPPRESS)
    options.add_argument("--built", action="append", default=[], help=SUPPRESS)
    arguments = options.parse_args()
    arguments.built = set(arguments.built)
    if arguments.rehearse:
        doubles = str(Path(__file__).parents[1] / "tests" / "doubles")
        sys.path.insert(0, doubles)
        os.environ["PYTHONPATH"] = os.pathsep.join([doubles, os.environ.get("PYTHONPATH", "")])
    if arguments.write_stock:
        for path in arguments.bundles:
            write_stock_graph(path, arguments.write_stock == "typed")
    elif arguments.task:
        logging.getLogger("siamedge").setLevel(logging.WARNING)
        for result in TASKS[arguments.task](arguments.bundles[0], arguments):
            print(RESULT_PREFIX + json.dumps(result), flush=True)
    else:
        return run_checks(arguments)
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
