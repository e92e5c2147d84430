"""The errors that every package raises to reject a config or other user input."""


class Refused(Exception):
    """The input was rejected before anything started. The message gives the cause and remedy, and is shown verbatim."""


class DoesNotFit(Refused):
    """The hardware is too small. The message gives only the cause; the caller searches for remedies to add."""

    def __init__(self, message: str, sections: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.sections = sections  # the roles that have ranks on the GPU that is too small


class NotEnoughGpus(DoesNotFit):
    pass
