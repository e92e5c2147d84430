"""The state that all choices and attempts of one HTTP request share."""

from dataclasses import dataclass

from disagg.router.admission import Ticket
from disagg.router.metrics import RequestSummary
from disagg.router.tenants import Tenant


@dataclass(kw_only=True)
class RequestContext:
    """An API handler passes it on to the dispatcher, with each choice."""

    request_id: str  # safe to put in a log or a header
    tenant: Tenant
    stream: bool
    summary: RequestSummary  # for the log and the metrics; each layer fills in what it knows
    ticket: Ticket
    version: int | None = None  # of the model; the dispatcher chooses it once
    adapter: str = ""  # the digest of its LoRA adapter

    def use_adapter(self, name: str, digest: str) -> None:
        self.summary.adapter, self.adapter = name, digest
        self.summary.fingerprint = self.fingerprint_of(self.summary.fingerprint)

    def fingerprint_of(self, base_weights: str | None) -> str | None:
        """The `system_fingerprint` of an answer from an instance with these weights."""
        return f"{base_weights}+{self.adapter[:12]}" if base_weights and self.adapter else base_weights
