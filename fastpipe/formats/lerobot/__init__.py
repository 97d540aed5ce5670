"""LeRobot datasets, v2.0 to v3.0: parquet tables and mp4 videos, read in place."""

from fastpipe.formats.lerobot.source import LeRobotFormat, with_resized_cameras

__all__ = ["LeRobotFormat", "with_resized_cameras"]
