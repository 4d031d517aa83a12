import os
import sys

import pytest

from siamedge.runtime.system import doctor, hardware
from siamedge.runtime.system.hardware import get_cpu_count


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_cpu_count_follows_affinity():
    cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cpus)})
    try:
        assert get_cpu_count() == 1
    finally:
        os.sched_setaffinity(0, cpus)


@pytest.mark.parametrize(
    ("cpu_info", "expected"),
    [
        ("flags : avx2 avx_vnni fma", True),
        ("flags : avx512_vnni\n", True),
        ("flags : avx2 avx512f", False),
        ("", False),
    ],
)
def test_vnni_is_read_from_the_cpu_flags(cpu_info, expected, monkeypatch):
    monkeypatch.setattr(hardware, "read_system_file", lambda _: cpu_info)
    assert hardware.has_vnni() == expected


@pytest.mark.parametrize(("machine", "expected"), [("aarch64", hardware.ARM_INT8_HINT), ("x86_64", None)])
def test_doctor_asks_for_onnxruntime_only_on_arm(machine, expected, monkeypatch, tmp_path):
    monkeypatch.setattr("platform.machine", lambda: machine)
    monkeypatch.setattr(doctor, "get_cpu_name", lambda: machine)  # The real one caches its result.
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert {item.name: item.fix for item in doctor.run_diagnostics(tmp_path)}["ONNX Runtime"] == expected
