"""Changes the number of instances while they serve."""

from launcher.deployment.supervisor import Supervisor
from topology.errors import Refused


class Scaler:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor

    async def scale(self, prefill: int | None, decode: int | None) -> None:
        raise Refused("Scaling is not available yet.")
