"""Run a bundle on an emulated Cortex-A76 with the aarch64 wheels, and compare its steps with this machine's FP32.

Emulation shows correctness, not speed. docs/raspberry-pi.md gives the setup.
"""

import json
import os
import platform
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from common import create_parser, print_table

import siamedge
from siamedge.runtime import Bundle, RunOptions, Tracker
from siamedge.runtime.boxes import compute_iou
from siamedge.runtime.bundle.manifest import PROBES
from siamedge.runtime.inference.selection import VariantSelector

# qemu 7 shows the host's /proc/cpuinfo, on which ONNX Runtime crashes. This is a Raspberry Pi 5's entry.
CPU_INFO = """processor\t: {index}
Features\t: fp asimd evtstrm aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc dcpop asimddp
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x4
CPU part\t: 0xd0b
CPU revision\t: 1

"""


def record_reference(bundle: Path, data: Path, step_count: int, directory: Path) -> np.ndarray:
    """Save the first frames and the FP32 boxes of each sequence to `directory`, and return the boxes of all steps."""
    expected = []
    with Tracker(bundle, "onnxruntime", "fp32", threads=1, confidence=False) as tracker:
        for index, sequence in enumerate(siamedge.read_sequences(data)):
            start = int(sequence.is_valid_start.argmax())
            frames = [frame for _, frame in sequence.read_frames(range(start, start + step_count + 1))]
            boxes = [tracker.init(frames[0], sequence.boxes[start]).box]
            for frame in frames[1:]:
                boxes.append(tracker.update(frame, around=boxes[-1]).box)
            np.savez(directory / f"{index:04}.npz", frames=frames, boxes=boxes)
            expected += boxes[1:]
    return np.array(expected)


def replay_steps(bundle: Bundle, variant: str, directory: Path) -> dict[str, Any]:
    """Return the boxes of `variant` from the saved FP32 boxes, and the precisions of its convolutions."""
    boxes, probes = [], bundle.load_arrays(PROBES)
    with Tracker(bundle, *variant.split("-"), threads=1, confidence=False) as tracker:
        for file in sorted(directory.glob("*.npz")):
            frames, previous_boxes = (np.load(file)[name] for name in ("frames", "boxes"))
            tracker.init(frames[0], previous_boxes[0])
            boxes += [tracker.update(frame, box).box for frame, box in zip(frames[1:], previous_boxes, strict=False)]
        network = tracker.network
        layers = network.search.profile(probes["search"][0], network.encode_template(probes["template"][0]), 1)
    return {"boxes": boxes, "convolutions": Counter(layer.precision for layer in layers if "Conv" in layer.kind)}


def run_guest(directory: Path, bundle_path: str, *variants: str) -> None:
    bundle = Bundle(bundle_path)
    selector = VariantSelector(bundle, RunOptions())
    result = {
        "machine": platform.machine(),
        "available": list(map(str, selector.list_available_variants())),
        "candidates": list(map(str, selector.list_candidates())),
        "variants": {variant: replay_steps(bundle, variant, directory) for variant in variants},
    }
    (directory / "result.json").write_text(json.dumps(result))


def run_emulator(prefix: Path, packages: Path, directory: Path, arguments: list[str]) -> dict[str, Any]:
    """Run `run_guest` with the Python in the conda environment `prefix` and the wheels installed in `packages`."""
    root = directory / "root"
    (root / "proc").mkdir(parents=True)
    (root / "proc" / "cpuinfo").write_text("".join(CPU_INFO.format(index=i) for i in range(os.cpu_count() or 1)))
    for name in ("lib", "lib64"):
        (root / name).symlink_to(prefix.resolve() / "aarch64-conda-linux-gnu" / "sysroot" / name)
    (directory / "siamedge").symlink_to(Path(siamedge.__file__).resolve().parent)
    environment = {"PYTHONPATH": f"{directory}:{packages.resolve()}", "SIAMEDGE_CACHE_DIR": str(directory / "cache")}
    command = ["qemu-aarch64", "-cpu", "cortex-a76", "-L", str(root), str(prefix / "bin" / "python3")]
    subprocess.run([*command, __file__, "--guest", directory, *arguments], env=os.environ | environment, check=True)
    result: dict[str, Any] = json.loads((directory / "result.json").read_text())
    return result


def main() -> None:
    if sys.argv[1:2] == ["--guest"]:
        run_guest(Path(sys.argv[2]), *sys.argv[3:])
        return
    parser = create_parser(__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("data", type=Path, help="annotated sequences")
    parser.add_argument("--prefix", type=Path, required=True, help="a linux-aarch64 conda environment with a sysroot")
    parser.add_argument("--packages", type=Path, required=True, help="a directory of installed aarch64 wheels")
    parser.add_argument("--variants", nargs="+", default=["onnxruntime-int8"])
    parser.add_argument("--steps", type=int, default=5, help="steps in each sequence")
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        expected = record_reference(arguments.bundle, arguments.data, arguments.steps, Path(name))
        guest_arguments = [str(arguments.bundle), *arguments.variants]
        result = run_emulator(arguments.prefix, arguments.packages, Path(name), guest_arguments)
    rows = []
    for variant, values in result["variants"].items():
        overlaps = compute_iou(values.pop("boxes"), expected)
        values["agreement"] = float(overlaps.mean())
        rows.append((variant, len(overlaps), f"{overlaps.mean():.3f}", f"{overlaps.min():.3f}", values["convolutions"]))
    print_table(("Variant", "Steps", "Step agreement", "Minimum", "Convolutions"), rows)
    if arguments.json:
        arguments.json.write_text(json.dumps(result))


if __name__ == "__main__":
    main()
