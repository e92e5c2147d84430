"""The error that every package raises for input that it will not act on."""


class Refused(Exception):
    """Nothing was started. The message names the cause and the remedy, and is shown as it is."""


class DoesNotFit(Refused):
    """The hardware is too small. The message has only the cause, as the caller can try out remedies."""

    def __init__(self, message: str, sections: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.sections = sections  # of the ranks on the GPU that is too small


class NotEnoughGpus(DoesNotFit):
    pass
