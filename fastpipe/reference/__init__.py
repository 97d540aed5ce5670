"""The workload that fastpipe is measured on: a diffusion policy, its data and its trainer."""

from fastpipe.reference.policy import DiTPolicy
from fastpipe.reference.resnet import IMAGENET_MEAN, IMAGENET_STD
from fastpipe.reference.robot_store import make_robot_store
from fastpipe.reference.step import TrainingStep
from fastpipe.reference.trainer import train

__all__ = [
    "IMAGENET_MEAN",
    "IMAGENET_STD",
    "DiTPolicy",
    "TrainingStep",
    "make_robot_store",
    "train",
]
