"""The options that protect the API: its keys and its TLS files. Error messages here must never quote a key."""

import os
import ssl
import unicodedata
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

from pydantic import AfterValidator, BeforeValidator

from launcher.config.parsing import NonEmptyStr
from topology.errors import Refused

if TYPE_CHECKING:
    from cryptography.x509 import Certificate

KEY_VARIABLE = "DISAGG_API_KEY"
ADMIN_KEY_VARIABLE = "DISAGG_ADMIN_KEY"
MAX_KEY_BYTES = 8000  # the router's HTTP parser refuses a header line of over 8,190 bytes


def _to_keys(value: Any) -> list[str]:
    """An empty key usually comes from a variable or a template that was not filled in, so it never means "no key"."""
    entries = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(entry, str | int | None) and not isinstance(entry, bool) for entry in entries):
        raise ValueError("should be a key, or a list of keys")
    keys = ["" if entry is None else str(entry).strip() for entry in entries]
    if not keys or not all(keys):
        raise ValueError("a key is empty. Fill it in, or leave the setting out to serve with no key")
    for key in keys:
        if any(unicodedata.category(char) in ("Cc", "Cs") and char != "\t" for char in key):
            raise ValueError("a key has a line break, a control character or invalid UTF-8, which no header can carry")
        if len(key.encode()) > MAX_KEY_BYTES:
            raise ValueError(f"a key has over {MAX_KEY_BYTES} bytes, which no header can carry")
    if len(set(keys)) < len(keys):
        raise ValueError("the same key is given twice. Each key is a tenant, so they must differ")
    return keys


def _to_one_key(value: Any) -> str:
    key, *others = _to_keys(value)
    if others:
        raise ValueError("should be one key")
    return key


def keys_from_environment(variable: str = KEY_VARIABLE) -> list[str]:
    """The variable has one key per line, since a newline is the only separator that no valid key can contain."""
    if variable not in os.environ:
        return []
    try:
        return _to_keys(os.environ[variable].removesuffix("\n").split("\n"))
    except ValueError as error:
        raise Refused(f"{variable}: {error}.") from None


def check_tls_files(certfile: str | None, keyfile: str | None) -> None:
    """Loads the files as the router will. Raises Refused if it could not serve with them."""

    def refuse_passphrase() -> NoReturn:  # without this, OpenSSL would ask for one on the terminal
        raise Refused(
            f"The private key in {keyfile or certfile} is encrypted. Give --ssl-keyfile a copy with no passphrase, "
            "which `openssl pkey -in KEY -out COPY` makes."
        )

    if certfile is None:
        if keyfile:
            raise Refused("--ssl-keyfile needs --ssl-certfile.")
        return
    for flag, path in (("--ssl-certfile", certfile), ("--ssl-keyfile", keyfile)):
        if path and not (os.path.isfile(path) and os.access(path, os.R_OK)):
            raise Refused(f"{flag} {path} is not a file that you can read.")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certfile, keyfile, refuse_passphrase)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise Refused(f"The key in {keyfile or certfile} does not belong to the certificate {certfile}.") from None
        key_place = f"--ssl-keyfile {keyfile}" if keyfile else "either the same file or --ssl-keyfile"
        raise Refused(
            f"Cannot load the TLS files ({error.reason or 'not PEM'}). --ssl-certfile {certfile} must hold a PEM "
            f"certificate, and {key_place} its private key."
        ) from None


def read_certificate(certfile: str) -> "Certificate":
    """The server's own certificate, which is the first in the file."""
    from cryptography.x509 import load_pem_x509_certificate  # slow to import, and most commands do not need it

    try:
        return load_pem_x509_certificate(Path(certfile).read_bytes())
    except (OSError, ValueError):
        raise Refused(f"Cannot read the deployment's certificate from {certfile}.") from None


ApiKeys = Annotated[list[str], BeforeValidator(_to_keys)]
AdminKey = Annotated[str, BeforeValidator(_to_one_key)]
# Absolute, as the router has another working directory. Symlinks are kept, as certificate renewal tools update them.
AbsolutePath = Annotated[NonEmptyStr, AfterValidator(lambda path: str(Path(os.path.expanduser(path)).absolute()))]
