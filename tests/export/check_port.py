"""Check the code of docs/porting.md against a package's test vectors. Usage: check_port.py PAGE PACKAGE...

It uses only that page and the package's files. SiamEdge and onnx cannot be imported.
"""

import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
from numpy.testing import assert_allclose


def load_port(page):
    """Return the names that the Python blocks of `page` define."""
    names = {}
    exec("\n".join(re.findall(r"(?s)```python\n(.*?)```", Path(page).read_text(encoding="utf-8"))), names)
    return SimpleNamespace(**names)


def read_tensors(directory, tensors):
    return {
        name: np.fromfile(directory / tensor["file"], tensor["dtype"]).reshape(tensor["shape"])
        for name, tensor in tensors.items()
    }


def check_package(port, package):
    directory = package / "vectors"
    vectors = json.loads((directory / "vectors.json").read_text())

    def read_image(name):
        return cv2.imread(str(directory / name))

    def check_tensors(actual, expected):
        """The vectors come from this machine and this engine, so they match far better than `output_tolerance`."""
        assert actual.keys() == expected.keys()
        for name, array in expected.items():
            assert_allclose(actual[name], array, atol=1e-4 * np.abs(array).max(), err_msg=name)

    init = vectors["init"]
    tracker = port.PortedTracker(package, read_image(init["frame"]), init["box"])
    settings = tracker.s
    assert_allclose(tracker.state, init["state"])
    assert tracker.padding_color == init["padding_color"]
    assert list(port.compute_rectangle(settings, tracker.state, "template")) == init["rectangle"]
    assert np.array_equal(tracker.template_crop, read_image(init["crop"]))
    check_tensors(tracker.inputs, read_tensors(directory, init["outputs"]))
    for step in vectors["steps"]:
        frame, tracker.state = read_image(step["frame"]), step["state"]
        expected_outputs = read_tensors(directory, step["outputs"])
        rectangles = [port.compute_rectangle(settings, step["state"], "search", f) for f in settings.scale_factors]
        assert list(map(list, rectangles)) == step["rectangles"]
        box, score = tracker.update(frame)
        assert np.array_equal(tracker.crops, list(map(read_image, step["crops"])))
        check_tensors(tracker.outputs, expected_outputs)
        assert_allclose(box, step["box"], atol=0.01)
        assert_allclose(score, step["score"], rtol=1e-3)
        next_state, _ = port.compute_next_state(settings, expected_outputs, step["state"], *frame.shape[1::-1])
        assert_allclose(next_state, step["next_state"], atol=0.01)
    print(settings.decoder, settings.crop, settings.precision, len(vectors["steps"]))


if __name__ == "__main__":
    sys.modules.update(siamedge=None, onnx=None)
    for argument in sys.argv[2:]:
        check_package(load_port(sys.argv[1]), Path(argument))
