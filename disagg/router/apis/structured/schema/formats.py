"""A regex for each string `format` that we enforce. Other formats are only annotations, as JSON Schema specifies.

Each regex accepts only what the RFC, pydantic and zod all accept: no year 0000, no leap second, and no host name that a
URL parser would read as a malformed IPv4 address. None uses look-ahead, which compiles to intersections that are slow
in llguidance.
"""

HEX = "[0-9a-fA-F]"
LEAP_YEAR = r"(?:\d\d(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)"
YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
DAY = r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
DATE = f"(?:{YEAR}-{DAY}|{LEAP_YEAR}-02-29)"
MINUTE = r"(?:[01]\d|2[0-3]):[0-5]\d"
TIME = rf"{MINUTE}:[0-5]\d(?:\.\d{{1,9}})?(?:Z|[+-]{MINUTE})"
COUNT = r"\d{1,6}"  # with more digits, a duration can overflow Python's timedelta
SECONDS = r"\d{1,8}(?:\.\d{1,9})?S"
CLOCK_DURATION = f"T(?:{COUNT}H(?:{COUNT}M)?(?:{SECONDS})?|{COUNT}M(?:{SECONDS})?|{SECONDS})"
CALENDAR_DURATION = f"(?:{COUNT}Y(?:{COUNT}M)?(?:{COUNT}D)?|{COUNT}M(?:{COUNT}D)?|{COUNT}D)"
DURATION = f"P(?:{COUNT}W|{CALENDAR_DURATION}(?:{CLOCK_DURATION})?|{CLOCK_DURATION})"

OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
IPV4 = rf"(?:{OCTET}\.){{3}}{OCTET}"
LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
SHORT_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,24}[A-Za-z0-9])?"
LAST_LABEL = "[A-Za-z](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
PORT = r"(?:\d{1,4}|[1-5]\d{4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5])"
# The counts keep an address within 64 characters before the @, and 254 in all.
ATOM = "[A-Za-z0-9_%+'-]"
MAILBOX = rf"{ATOM}{{1,64}}|{ATOM}{{1,31}}\.{ATOM}{{1,32}}|{ATOM}{{1,20}}(?:\.{ATOM}{{1,20}}){{2}}"
MAILBOX += rf"|{ATOM}{{1,12}}(?:\.{ATOM}{{1,12}}){{3,4}}"
MAIL_LABEL = "[A-Za-z0-9]{1,39}|[A-Za-z0-9]{1,19}-[A-Za-z0-9]{1,19}|[A-Za-z0-9]{1,9}(?:-[A-Za-z0-9]{1,9}){2,3}"
EMAIL = rf"(?:{MAILBOX})@(?:(?:{MAIL_LABEL})\.){{1,4}}[A-Za-z]{{2,24}}"


def _groups(most: int) -> str:
    return f"(?:{HEX}{{1,4}}(?::{HEX}{{1,4}}){{0,{most - 1}}})?" if most else ""


def _ipv6() -> str:
    shortened = (f"{_groups(before)}::{_groups(7 - before)}" for before in range(8))
    return f"(?:(?:{HEX}{{1,4}}:){{7}}{HEX}{{1,4}}|{'|'.join(shortened)}|::ffff:{IPV4})"


def _uuid(version: str = HEX, variant: str = HEX) -> str:
    return f"{HEX}{{8}}-{HEX}{{4}}-{version}{HEX}{{3}}-{variant}{HEX}{{3}}-{HEX}{{12}}"


IPV6 = _ipv6()
URI_CHARACTER = rf"(?:[\w.~!$&'()*+,;=:@-]|%{HEX}{HEX})"
QUERY = rf"(?:\?(?:{URI_CHARACTER}|[/?])*)?(?:#(?:{URI_CHARACTER}|[/?])*)?"
PATH = rf"(?:/{URI_CHARACTER}*)*{QUERY}"
HOST = rf"(?:(?:{LABEL}\.)*{LAST_LABEL}|{IPV4}|\[{IPV6}\])"
AUTHORITY = rf"(?:[\w.~-]+(?::[\w.~!$&*+=-]*)?@)?{HOST}(?::{PORT})?"
HTTP_URL = f"https?://{AUTHORITY}{PATH}"
URI = rf"[a-z][a-z0-9+.-]{{0,31}}://{AUTHORITY}{PATH}|(?:file|sqlite|unix):///{URI_CHARACTER}*{PATH}"
# URIs with no host, such as mailto: and urn:. Excluding f, h and w rules out ftp, http and ws, which need one.
URI += rf"|[a-egi-vx-z][a-z0-9+.-]{{0,31}}:{URI_CHARACTER}+{PATH}"
IPV4_INTERFACE = rf"{IPV4}(?:/(?:3[0-2]|[12]?\d))?"
IPV6_INTERFACE = rf"{IPV6}(?:/(?:12[0-8]|1[01]\d|[1-9]?\d))?"

FORMATS = {
    "date": DATE,
    "time": TIME,
    "date-time": f"{DATE}T{TIME}",
    "duration": DURATION,
    "email": EMAIL,
    "hostname": rf"{LABEL}(?:\.{LABEL}){{0,2}}|{LABEL}(?:\.{SHORT_LABEL}){{3,7}}",
    "ipv4": IPV4,
    "ipv6": IPV6,
    "uri": URI,
    "uuid": _uuid(),
    # The rest are pydantic's or zod's own.
    **{f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)},
    "ipvanyaddress": f"{IPV4}|{IPV6}",
    "ipv4interface": IPV4_INTERFACE,
    "ipv6interface": IPV6_INTERFACE,
    "ipvanyinterface": f"{IPV4_INTERFACE}|{IPV6_INTERFACE}",
    "fraction": r"-?\d{1,20}(?:/[1-9]\d{0,19}|\.\d{1,20})?",
}
HTTP_URL_LENGTH = 2083  # pydantic's HttpUrl is recognizable only by this maxLength


def format_regex(name: str, max_length: int | None) -> str | None:
    return HTTP_URL if (name, max_length) == ("uri", HTTP_URL_LENGTH) else FORMATS.get(name)
