"""The one error that every package raises for input that it will not act on."""


class Refused(Exception):
    """Nothing was started. The message names the cause and the remedy, and is shown as it is."""
