"""OpenVINO and NNCF report their use unless told otherwise before they are imported."""

import os


def disable_telemetry() -> None:
    """Set the opt-out environment variables of OpenVINO, NNCF and ONNX Runtime."""
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    os.environ["NNCF_CI"] = "1"
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
