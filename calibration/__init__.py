"""INT8 calibration within an accuracy budget. The entry point is `siamedge.calibration.calibrate.calibrate`."""

import siamedge.runtime  # noqa: F401 (disables telemetry)
