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
