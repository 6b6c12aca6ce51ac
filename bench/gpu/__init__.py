"""The checks and benchmarks of `tools/gpu-check`."""
