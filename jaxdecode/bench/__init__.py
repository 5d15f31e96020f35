"""`jaxdecode bench`: workloads, baselines, timing and the report."""
