"""Several trackers on one dataset. The entry point is `siamedge.benchmarks.leaderboard.compare.compare_trackers`."""
