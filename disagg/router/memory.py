"""Bounds the memory that the router holds for clients. When it exceeds the budget, the largest account is evicted.

That way, neither stalled uploads nor unread responses can keep a small request out. Two things are never evicted: the
prompt of an answer that has begun, and the requests of a tenant that holds less than its guaranteed share.

The budget is for the whole deployment. A router may borrow what the others leave free, and evicts only while it holds
more than an equal part.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable

from disagg.router import limits
from disagg.router.errors import ApiError
from disagg.router.shared import Column, RouterTable

EVICTABLE_SHARE = 1 / 8  # of the budget stays available however much is protected, so that small requests get in
SMALL_BYTES = 64 << 10  # an account up to this size can always be protected


def out_of_memory(own_bytes: int = 0, max_bytes: int | None = None) -> ApiError:
    """The error for a request that was evicted while it held this much."""
    budget = f"{max_bytes >> 20} MiB" if max_bytes else "buffers"
    if max_bytes and own_bytes > max_bytes:
        return ApiError(400, f"The request and its answer need more than {budget}. Ask for less at once.")
    return ApiError(429, f"The router's {budget} for requests are full. Try again shortly.")


class _TenantMemory:
    def __init__(self) -> None:
        self.used = 0
        # Evictable accounts, by the bit length of their size. Searching thousands of accounts would stall the loop.
        self.by_magnitude: defaultdict[int, dict[Account, None]] = defaultdict(dict)

    @property
    def largest_magnitude(self) -> int:
        return max((magnitude for magnitude, accounts in self.by_magnitude.items() if accounts), default=0)


class MemoryBudget:
    def __init__(self, table: RouterTable) -> None:
        self.num_tenants = 1
        self.takes_images = False
        self._table = table
        self._tenants: defaultdict[str, _TenantMemory] = defaultdict(_TenantMemory)

    @property
    def max_bytes(self) -> int:
        return limits.MAX_HELD_BYTES_WITH_IMAGES if self.takes_images else limits.MAX_HELD_BYTES

    @property
    def max_body_bytes(self) -> int:
        return limits.MAX_IMAGE_BODY_BYTES if self.takes_images else limits.MAX_BODY_BYTES

    @property
    def used(self) -> int:
        return self._table.own[Column.HELD_BYTES]

    def resize(self, account: "Account", size: int) -> None:
        tenant = self._tenants[account.tenant]
        tenant.used += size - account.size
        self._table.own[Column.HELD_BYTES] += size - account.size
        if account.is_protected:
            self._table.own[Column.PROTECTED_BYTES] += size - account.size
        elif size.bit_length() != account.size.bit_length():
            tenant.by_magnitude[account.size.bit_length()].pop(account, None)
            if size:
                tenant.by_magnitude[size.bit_length()][account] = None
        account.size = size

    def make_room(self) -> None:
        own_part = self.max_bytes / self._table.num_routers
        while (
            self.used > own_part
            and self.used - self._table.own[Column.PROTECTED_BYTES] > EVICTABLE_SHARE * own_part
            and self._table.total(Column.HELD_BYTES) > self.max_bytes
        ):
            over_share = [memory for name, memory in self._tenants.items() if self._is_over_share(name)]
            tenant = max(over_share, key=lambda memory: memory.largest_magnitude, default=None)
            if tenant is None or not tenant.largest_magnitude:
                return
            next(reversed(tenant.by_magnitude[tenant.largest_magnitude])).evict()  # among equals, the newest

    def can_protect(self, account: "Account") -> bool:
        if account.size <= SMALL_BYTES or not self._is_over_share(account.tenant):
            return True
        return self._table.total(Column.PROTECTED_BYTES) + account.size <= self.max_bytes

    def _is_over_share(self, tenant: str) -> bool:
        """Half of the budget is divided among the tenants. Without API keys, nobody has a guaranteed share."""
        share = self.max_bytes / 2 / self.num_tenants / self._table.num_routers
        return not tenant or self._tenants[tenant].used > share


class Account:
    """Memory that is held for one request, and is evicted as a whole. A closed account counts nothing."""

    def __init__(self, budget: MemoryBudget, on_evict: Callable[[], None], tenant: str = "") -> None:
        self.tenant = tenant
        self.size = 0
        self.is_protected = False
        self._budget = budget
        self._on_evict: Callable[[], None] | None = on_evict  # None once the account is closed
        self._sizes: dict[Hashable, int] = {}

    def set(self, item: Hashable, num_bytes: int) -> None:
        """Replaces the item's earlier size, so an item that several choices share counts once."""
        if self._on_evict:
            self._budget.resize(self, self.size + num_bytes - self._sizes.get(item, 0))
            self._sizes[item] = num_bytes
            self._budget.make_room()

    def protect(self) -> None:
        """Exempts the account from eviction. If too much is protected already, evicts it instead."""
        if self.is_protected:
            return
        if not self._budget.can_protect(self):
            self.evict()
        size = self.size
        self._budget.resize(self, 0)
        self.is_protected = True
        self._budget.resize(self, size)

    def evict(self) -> None:
        assert self._on_evict  # a closed account is empty, so it is never chosen
        self._on_evict()
        self.close()

    def close(self) -> None:
        # Both refer back to the request, which would otherwise wait for the garbage collector.
        self._on_evict = None
        self._sizes.clear()
        self._budget.resize(self, 0)
