"""The checks and timed workloads behind `fastpipe selfcheck` and `fastpipe bench`."""
