"""Regexes for the JSON numbers in a range, with a bounded number of digits.

llguidance's own regexes allow an endless fraction or exponent, and JSON Schema has no keyword to limit those.
"""

import math
import sys
from fractions import Fraction

from disagg.router.limits import MAX_FRACTION_DIGITS, MAX_INTEGER_DIGITS

Bound = int | float | None  # inclusive
FRACTION = rf"(?:\.[0-9]{{1,{MAX_FRACTION_DIGITS}}})?"
SMALLEST_DOUBLE, LARGEST_DOUBLE = Fraction(repr(math.ulp(0))), Fraction(repr(sys.float_info.max))
LARGEST_MANTISSA = 10 - Fraction(1, 10**MAX_FRACTION_DIGITS)


def integer_regex(low: Bound, high: Bound) -> str | None:
    """None if the range is empty. A bound in the schema overrides the limit on digits."""
    options = []
    for sign, least, most in _magnitudes(low, high):
        first = max(math.ceil(least), 1 if sign else 0)
        last = _default_limit(least) if most is None else math.floor(most)
        if first <= last:
            options.append(sign + _integers(first, last))
    return "|".join(options) or None


def number_regex(low: Bound, high: Bound) -> str | None:
    """None if the range is empty."""
    options = []
    for sign, least, most in _magnitudes(low, high):
        limit = Fraction(_default_limit(least))
        forms = [_decimals(least, limit if most is None else min(most, limit)), *_scientific(least, most)]
        options += [sign + form for form in forms if form]
    if low is None and high is None:
        options.append(rf"-?(?:0|[1-9][0-9]{{0,{MAX_INTEGER_DIGITS - 1}}}){FRACTION}[eE][+-]?[0-9]{{1,2}}")
    elif low is None or high is None or low <= high:  # the forms above may miss an integer bound that is huge
        options += [repr(bound).replace(".", r"\.").replace("+", r"\+") for bound in (low, high) if bound is not None]
    return "|".join(options) or None


def _magnitudes(low: Bound, high: Bound) -> list[tuple[str, Fraction, Fraction | None]]:
    """For each sign that the range has, the least and the greatest absolute value."""
    first, last = (None if bound is None else Fraction(repr(bound)) for bound in (low, high))
    zero = Fraction(0)
    ranges = []
    if last is None or last >= 0:
        ranges.append(("", max(first or zero, zero), last))
    if first is None or first < 0:
        ranges.append(("-", max(-(last or zero), zero), None if first is None else -first))
    return ranges


def _default_limit(least: Fraction) -> int:
    return int("9" * max(MAX_INTEGER_DIGITS, len(str(math.ceil(least))) + 1))


def _scientific(least: Fraction, most: Fraction | None) -> list[str]:
    """Regexes for scientific notation, with a mantissa in [1, 10), narrowed at the lowest and highest exponents."""
    least, most = max(least, SMALLEST_DOUBLE), LARGEST_DOUBLE if most is None else min(most, LARGEST_DOUBLE)
    if least > most:
        return []
    first, last = _exponent(least), _exponent(most)
    forms = []
    for power in sorted({first, last}):
        scale = Fraction(10) ** power
        if mantissa := _decimals(max(least / scale, Fraction(1)), min(most / scale, LARGEST_MANTISSA)):
            forms.append(mantissa + _powers(power, power))
    if first + 1 < last:
        forms.append(f"[1-9]{FRACTION}{_powers(first + 1, last - 1)}")
    return forms


def _powers(first: int, last: int) -> str:
    options = [rf"\+?0?{_integers(max(first, 0), last)}"] if last >= 0 else []
    if first < 0:
        options.append(f"-0?{_integers(max(-last, 1), -first)}")
    return f"[eE](?:{'|'.join(options)})"


def _exponent(value: Fraction) -> int:
    guess = len(str(value.numerator)) - len(str(value.denominator))
    return guess if Fraction(10) ** guess <= value else guess - 1


def _decimals(least: Fraction, most: Fraction) -> str | None:
    scale = 10**MAX_FRACTION_DIGITS
    first, last = math.ceil(least * scale), math.floor(most * scale)
    if first > last:
        return None
    (first_whole, first_part), (last_whole, last_part) = divmod(first, scale), divmod(last, scale)
    if first_whole == last_whole:
        return f"{first_whole}{_fraction(first_part, last_part)}"
    options = [f"{first_whole}{_fraction(first_part, scale - 1)}", f"{last_whole}{_fraction(0, last_part)}"]
    if first_whole + 1 < last_whole:
        options.append(_integers(first_whole + 1, last_whole - 1) + FRACTION)
    return f"(?:{'|'.join(options)})"


def _fraction(first: int, last: int) -> str:
    digits = _digits(str(first).zfill(MAX_FRACTION_DIGITS), str(last).zfill(MAX_FRACTION_DIGITS), may_stop=True)
    return rf"(?:\.{digits}){'' if first else '?'}"


def _integers(first: int, last: int) -> str:
    low, high = str(first), str(last)
    if len(low) == len(high):
        return _digits(low, high)
    options = [_digits(low, "9" * len(low)), _digits("1".ljust(len(high), "0"), high)]
    if len(low) + 1 < len(high):
        options.append(f"[1-9][0-9]{{{len(low)},{len(high) - 2}}}")
    return f"(?:{'|'.join(options)})"


def _digits(low: str, high: str, may_stop: bool = False) -> str:
    """A regex for the digit strings from `low` to `high`, of equal length. `may_stop` makes trailing 0s optional."""
    if not low.strip("0") and high.strip("0" if high[0] == "0" else "9") == "":
        return f"[0-{high[0]}]{{{1 if may_stop else len(low)},{len(low)}}}"

    def rest(first: str, last: str) -> str:
        if not first:
            return ""
        digits = _digits(first, last, may_stop)
        return f"(?:{digits})?" if may_stop and not first.strip("0") else digits

    if low[0] == high[0]:
        return low[0] + rest(low[1:], high[1:])
    zeros, nines = "0" * len(low[1:]), "9" * len(low[1:])
    options = [low[0] + rest(low[1:], nines), high[0] + rest(zeros, high[1:])]
    if int(low[0]) + 1 < int(high[0]):
        options.append(f"[{int(low[0]) + 1}-{int(high[0]) - 1}]{rest(zeros, nines)}")
    return f"(?:{'|'.join(options)})"
