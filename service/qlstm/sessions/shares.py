"""Divides one limit among the owners of a server, so that none can take it all."""

from collections.abc import Collection, Mapping


class Shares:
    """Half of the limit is reserved, in equal parts, for the owners. The other half goes to whoever asks first.

    A single owner can take everything. Whoever is not among `owners` has no reserve.
    """

    def __init__(self, limit: int, owners: Collection[str]) -> None:
        self.limit = limit
        self._owners = frozenset(owners)
        self._reserve = limit // (2 * len(self._owners)) if len(self._owners) > 1 else 0
        self.reset({})

    def reset(self, used: Mapping[str, int]) -> None:
        """Replaces what every owner uses with a new count."""
        self.used = 0
        self._used: dict[str, int] = {}
        self._unused_reserves = self._reserve * len(self._owners)
        for owner, amount in used.items():
            self.add(owner, amount)

    def used_by(self, owner: str) -> int:
        return self._used.get(owner, 0)

    def room(self, owner: str) -> int:
        """How much more this owner may take."""
        free, own = self.limit - self.used, self._unused_reserve(owner)
        return max(min(free, max(free - self._unused_reserves + own, own)), 0)

    def most(self, owner: str) -> int:
        """What this owner could take of an idle server. Waiting never makes room for more."""
        return self.limit - self._reserve * (len(self._owners) - (owner in self._owners))

    def add(self, owner: str, amount: int) -> None:
        """Counts what an owner takes or, if negative, gives back. It checks nothing."""
        self._unused_reserves -= self._unused_reserve(owner)
        self._used[owner] = self.used_by(owner) + amount
        self._unused_reserves += self._unused_reserve(owner)
        self.used += amount

    def _unused_reserve(self, owner: str) -> int:
        return max(self._reserve - self.used_by(owner), 0) if owner in self._owners else 0
