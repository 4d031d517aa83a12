"""The names that `import siamedge` provides."""

import subprocess
import sys

import pytest

import siamedge
import siamedge.runtime


def test_import_loads_no_dependency():
    script = "import sys, siamedge; assert not {'numpy', 'pydantic', 'cv2', 'torch', 'joblib'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("package", [siamedge, siamedge.runtime])
def test_exported_names_resolve_to_functions_and_classes(package):
    assert set(package.__all__) <= set(dir(package))
    assert [name for name in package.__all__ if not callable(getattr(package, name))] == []
    assert not hasattr(package, "missing_name")


def test_export_function_does_not_collide_with_the_subpackage():
    assert siamedge.export_bundle is siamedge.export.exporter.export
