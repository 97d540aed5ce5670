"""DataLoaders for the end-to-end benchmarks to stand beside: those of `fastpipe selfcheck`."""

from fastpipe.cli.workloads import best_worker_count, loader_with_workers

__all__ = ["best_worker_count", "loader_with_workers"]
