"""Chooses between reading a few ranges of a remote shard and waiting for all of it.

It is the choice between renting and buying. Ranges let the first batches through while shards
download, and keep scattered reads from churning a small cache; a shard in steady use is bought.
"""

from collections.abc import Sequence
from dataclasses import dataclass

REQUEST_BYTES = 256 << 10
"""What one small request costs, in the bytes that a download would move in its place."""

_FEW_REQUESTS = 8


@dataclass
class _Account:
    bytes: int = 0
    requests: int = 0
    refused: bool = False


class Rent:
    """Threads share it without a lock: a lost update only shifts a choice."""

    def __init__(self, sizes: Sequence[int], capacity: int, fits: bool, sliced: bool) -> None:
        self._sizes = sizes
        self.fits = fits
        # The lanes shuffle never needs more shards at once, even where lanes move on together.
        self._most_in_use = len(sizes) if fits else capacity if sliced else max(2 * capacity, 16)
        self._accounts: dict[int, _Account] = {}

    def should_download(
        self, slot: int, runs: Sequence[tuple[int, int]], shards_in_batch: int
    ) -> bool:
        """Whether to cache the shard rather than fetch these byte ranges of it."""
        if shards_in_batch > self._most_in_use:
            return False
        size, account = self._sizes[slot], self._account(slot)
        first, refused_for_long = account.requests == 0, account.bytes > size / 32
        account.bytes += sum(stop - start for start, stop in runs)
        account.requests += len(runs)
        if account.refused and refused_for_long:
            # A download now would fetch the same bytes twice. The next pass tries afresh.
            if account.bytes >= size:
                self.settle(slot)
            return False
        if self.fits and first and len(runs) <= _FEW_REQUESTS:
            return account.bytes > size / 4
        # What the cache cannot keep is downloaded every epoch, and so is the rent paid on it.
        allowance = size / 4 if self.fits else size / 64
        return account.bytes + account.requests * REQUEST_BYTES > allowance

    def refuse(self, slot: int) -> None:
        """The cache had no room for the shard."""
        self._account(slot).refused = True

    def settle(self, slot: int) -> None:
        self._accounts.pop(slot, None)

    def _account(self, slot: int) -> _Account:
        # Only the latest shards have accounts, so scattered reads never add up to a download.
        account = self._accounts[slot] = self._accounts.pop(slot, _Account())
        if len(self._accounts) > self._most_in_use:
            self._accounts.pop(next(iter(self._accounts.copy())), None)
        return account
