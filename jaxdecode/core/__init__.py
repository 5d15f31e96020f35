"""What every op stands on: argument checks, the `Op` wrapper, and the launch of a kernel."""
