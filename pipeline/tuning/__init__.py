"""The search for better tracking settings. The entry point is `siamedge.pipeline.tuning.tune.tune`."""
