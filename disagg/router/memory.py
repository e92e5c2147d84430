"""Bounds the bytes that the router holds for clients. When they exceed the budget, whoever holds the most is evicted.

So neither stalled uploads nor unread responses can keep a small request out. Two things are never evicted: the prompt
of an answer that has begun, and the requests of a tenant that holds less than its guaranteed share.

The budget is the whole deployment's. A router may borrow what the others leave free, and evicts only while it holds
more than an equal part.
"""

from collections import defaultdict
from collections.abc import Callable

from disagg.router import limits
from disagg.router.errors import ApiError
from disagg.router.shared import Column, RouterTable

EVICTABLE_SHARE = 1 / 8  # of the budget, however much is protected, so that small requests always get in
SMALL_BYTES = 64 << 10


class _TenantMemory:
    def __init__(self) -> None:
        self.used = 0
        # By the bit length of their evictable size. A search of every account would stall the loop in a crowd.
        self.by_magnitude: defaultdict[int, dict[Account, None]] = defaultdict(dict)

    @property
    def largest_magnitude(self) -> int:
        return max((magnitude for magnitude, accounts in self.by_magnitude.items() if accounts), default=0)


class MemoryBudget:
    def __init__(self, table: RouterTable) -> None:
        self._table = table
        self.num_tenants = 1
        self.evictable = 0
        self.protected = 0
        self._tenants: defaultdict[str, _TenantMemory] = defaultdict(_TenantMemory)

    @property
    def used(self) -> int:
        return self.evictable + self.protected

    def resize(self, account: "Account", size: int, protected: int) -> None:
        tenant = self._tenants[account.tenant]
        old, new = account.size.bit_length(), size.bit_length()
        if old != new:
            tenant.by_magnitude[old].pop(account, None)
            if size:
                tenant.by_magnitude[new][account] = None
        tenant.used += size - account.size + protected - account.protected
        self.evictable += size - account.size
        self.protected += protected - account.protected
        account.size, account.protected = size, protected
        self._table.own[Column.HELD_BYTES] = self.evictable + self.protected
        self._table.own[Column.PROTECTED_BYTES] = self.protected

    def make_room(self) -> None:
        own_part = limits.MAX_HELD_BYTES / self._table.num_routers
        while (
            self.evictable > EVICTABLE_SHARE * own_part
            and self.used > own_part
            and self._table.total(Column.HELD_BYTES) > limits.MAX_HELD_BYTES
        ):
            over_share = [memory for name, memory in self._tenants.items() if self._is_over_share(name)]
            tenant = max(over_share, key=lambda memory: memory.largest_magnitude, default=None)
            if tenant is None or not tenant.largest_magnitude:
                return
            next(reversed(tenant.by_magnitude[tenant.largest_magnitude])).evict()  # among equals, the first stay

    def can_protect(self, account: "Account") -> bool:
        if account.size <= SMALL_BYTES or not self._is_over_share(account.tenant):
            return True
        return self._table.total(Column.PROTECTED_BYTES) + account.size <= limits.MAX_HELD_BYTES

    def _is_over_share(self, tenant: str) -> bool:
        """Half of the budget is divided among the tenants. Connections, and clients with no key, have no share."""
        share = limits.MAX_HELD_BYTES / 2 / self.num_tenants / self._table.num_routers
        return not tenant or self._tenants[tenant].used > share


class Account:
    """The bytes that are held for one connection or one request. Once it is closed, it counts nothing."""

    def __init__(self, budget: MemoryBudget, on_evict: Callable[[ApiError], None], tenant: str = "") -> None:
        self.tenant = tenant
        self.size = 0  # what an eviction goes by
        self.protected = 0
        self._budget = budget
        self._on_evict: Callable[[ApiError], None] | None = on_evict  # None once the account is closed

    def add(self, num_bytes: int) -> None:
        """A negative number gives bytes back."""
        self._resize(max(self.size + num_bytes, 0), self.protected)

    def add_protected(self, num_bytes: int) -> None:
        self._resize(self.size, max(self.protected + num_bytes, 0))

    def protect(self) -> None:
        """What it holds now will never cause its eviction. If the budget has no room for that, it is evicted now."""
        if not self._on_evict or self._budget.can_protect(self):
            self._resize(0, self.protected + self.size)
        else:
            self.evict()

    def evict(self) -> None:
        budget = f"{limits.MAX_HELD_BYTES >> 20} MiB"
        if self.size + self.protected > limits.MAX_HELD_BYTES:
            error = ApiError(400, f"The request and its answer need more than {budget}. Ask for less at once.")
        else:
            error = ApiError(429, f"The router's {budget} for requests are full. Try again shortly.")
        on_evict = self._on_evict
        assert on_evict  # a closed account has no size, so it is never chosen
        self.close()
        on_evict(error)

    def close(self) -> None:
        self._on_evict = None  # it refers to the owner, which would otherwise wait for the garbage collector
        self._budget.resize(self, 0, 0)

    def _resize(self, size: int, protected: int) -> None:
        if self._on_evict:
            self._budget.resize(self, size, protected)
            self._budget.make_room()
