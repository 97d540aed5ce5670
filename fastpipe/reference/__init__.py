"""The workload that fastpipe is measured on: a diffusion policy, its data and its trainer."""

from fastpipe.reference.robot_store import make_robot_store

__all__ = ["make_robot_store"]
