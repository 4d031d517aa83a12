"""Energy per frame, on boards that measure their input power."""

import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from siamedge.runtime.system.hardware import read_system_file

HWMON = Path("/sys/class/hwmon")
# Orin Nano and NX have one rail for the whole module. AGX Orin's three add up to it.
MODULE_RAIL_SETS = (("VDD_IN",), ("VIN",), ("VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"))


def find_power_meter(root: Path = HWMON) -> Callable[[], float] | None:
    """Return a function that reads the input power in watts, or None if the hwmon devices under `root` give none."""
    rails = {
        read_system_file(label): (label.with_name(f"in{channel}_input"), label.with_name(f"curr{channel}_input"))
        for label in root.glob("*/in[0-9]_label")
        for channel in [label.name[2]]
    }
    readable = {name for name, files in rails.items() if all(read_system_file(file).isdecimal() for file in files)}
    names = next((names for names in MODULE_RAIL_SETS if readable.issuperset(names)), None)
    if names:
        return lambda: (
            sum(int(read_system_file(rails[name][0])) * int(read_system_file(rails[name][1])) for name in names) / 1e6
        )
    # Thor's INA3221 covers only some rails. Its input rail has an INA238, which is unlabeled and reports microwatts.
    for power_file in sorted(root.glob("*/power1_input")):
        if read_system_file(power_file.with_name("name")) == "ina238" and read_system_file(power_file).isdecimal():
            return partial(_read_watts, power_file)
    return None


def _read_watts(microwatt_file: Path) -> float:
    return int(read_system_file(microwatt_file)) / 1e6


def measure_joules_per_run(job: Callable[[], object], meter: Callable[[], float], seconds: float = 3.0) -> float:
    """Repeat `job` for `seconds`, and return the module's joules per call, including idle power.

    The job is not interleaved with others, since `meter` updates too slowly to separate them.
    """
    watts: list[float] = []
    stop_event = threading.Event()

    def sample_power() -> None:
        while not stop_event.wait(seconds / 50):
            watts.append(meter())

    sampler, run_count, start_time = threading.Thread(target=sample_power), 0, time.perf_counter()
    sampler.start()
    try:
        while time.perf_counter() - start_time < seconds:
            job()
            run_count += 1
    finally:
        elapsed = time.perf_counter() - start_time
        stop_event.set()
        sampler.join()
    steady_watts = watts[len(watts) // 4 :] or [meter()]
    return sum(steady_watts) / len(steady_watts) * elapsed / run_count
