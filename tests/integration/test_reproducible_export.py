import pytest
from helpers import read_directory

from siamedge.export.exporter import export


@pytest.mark.slow
def test_two_exports_are_byte_identical(checkpoint, exported, tmp_path):
    second = export(checkpoint("nanotrackv2"), tmp_path / "bundle", adaptive=False)
    assert read_directory(second.path) == read_directory(exported("nanotrackv2").path)
