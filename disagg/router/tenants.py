"""Each API key is a tenant, with its own prefix cache and its own share of the queue."""

import hashlib
import hmac
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from aiohttp import BasicAuth

from disagg.router.errors import ApiError
from disagg.settings import RouterSettings

NAME_LENGTH = 8


@dataclass(frozen=True)
class Tenant:
    name: str  # for logs and metrics; an HMAC under the deployment's secret, so it cannot be used to guess the key
    is_operator: bool  # only the first API key may raise its requests' priority, or choose their instances
    salt: bytes = field(default=b"", repr=False)

    def cache_salt(self, requested: str) -> str:
        """The salt that engines get for the client's `cache_salt`. No input can produce another tenant's salt."""
        return hmac.new(self.salt, requested.encode(), hashlib.sha256).hexdigest()

    def require_operator(self, action: str, param: str | None = None) -> None:
        if not self.is_operator:
            raise ApiError(403, f"Only the deployment's first API key may {action}.", param)


ANONYMOUS = Tenant("", is_operator=True)  # every client of a deployment that has no keys


class Tenants:
    def __init__(self, api_keys: Sequence[str], secret: str, admin_keys: Sequence[str] = (), epoch: str = "") -> None:
        """`admin_keys` are for the routes that change what every client gets. A new `epoch` changes every salt."""
        self._secret = secret.encode()
        self._admin_digests = {_digest(self._secret, key) for key in admin_keys}
        self._anonymous = replace(ANONYMOUS, salt=epoch.encode())
        self._admin = Tenant("admin", False, _digest(b"admin cache salt" + epoch.encode(), "".join(admin_keys[:1])))
        self._by_digest: dict[bytes, Tenant] = {}
        for index, key in enumerate(dict.fromkeys(api_keys)):
            digest = _digest(self._secret, key)
            # The salt does not depend on the launch's secret, so a tenant finds its disk cache after a new launch.
            self._by_digest[digest] = Tenant(_name_of(digest), index == 0, _digest(b"cache salt" + epoch.encode(), key))

    @classmethod
    def of(cls, settings: RouterSettings) -> "Tenants":
        admin_keys = list(filter(None, (settings.admin_key, settings.control_token)))
        return cls(settings.api_keys, settings.secret, admin_keys, settings.cache_epoch)

    @property
    def names(self) -> list[str]:
        """In the order of their keys."""
        return [tenant.name for tenant in self._by_digest.values()]

    def authenticate(self, headers: Mapping[str, str]) -> Tenant:
        """Keys are looked up by their HMAC, so the lookup's timing reveals nothing about them."""
        if not self._by_digest:
            return self._anonymous
        for key in _offered_keys(headers):
            if tenant := self._by_digest.get(_digest(self._secret, key)):
                return tenant
        if self.is_admin(headers):  # a trainer sends its rollouts with the same key
            return self._admin
        message = "Send the API key as `Authorization: Bearer KEY` or `X-Api-Key: KEY`."
        raise ApiError(401, message, code="invalid_api_key")

    def is_admin(self, headers: Mapping[str, str]) -> bool:
        """The key may also be the password of a URL, as trainers' clients have no option for headers."""
        keys = _offered_keys(headers)
        with suppress(ValueError):
            keys.append(BasicAuth.decode(headers.get("Authorization", "")).password)
        return any(_digest(self._secret, key) in self._admin_digests for key in keys)


def _offered_keys(headers: Mapping[str, str]) -> list[str]:
    scheme, _, bearer = headers.get("Authorization", "").partition(" ")
    return list(filter(None, (bearer if scheme.lower() == "bearer" else "", headers.get("X-Api-Key", ""))))


def _digest(secret: bytes, key: str) -> bytes:
    return hmac.digest(secret, b"tenant:" + key.encode(errors="surrogateescape"), "sha256")


def _name_of(digest: bytes) -> str:
    return "key-" + hashlib.sha256(digest).hexdigest()[:NAME_LENGTH]
