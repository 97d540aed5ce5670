"""LeRobot datasets."""

from fastpipe.formats.protocol import Format


class LeRobotFormat(Format):
    """Recognises nothing yet."""
