"""End-to-end workflows: compile, the demo, the report and the stock baseline."""

import siamedge.runtime  # noqa: F401 (disables telemetry)
