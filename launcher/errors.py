"""The launcher's counterpart of topology.errors.Refused."""


class Failed(Exception):
    """The run or check failed after it had started. The message is shown as it is, and the exit status is 1."""
