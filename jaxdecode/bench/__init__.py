"""Every benchmark: workloads, baselines, timing and the report."""
