"""The tracker's queue: the requests that wait for a device under one key."""

from bisect import bisect_left, insort
from operator import attrgetter

from tunefleet.fleet.tracker.records import Request

_rank = attrgetter("rank")


class RequestQueue:
    """Waiting requests, served by highest priority and then by earliest arrival.

    The list is sorted with the next request last, so removing that one shifts no others. `by_host`
    has the same order for each client host, because an idle device may only be borrowed from its
    holder's own host.
    """

    def __init__(self) -> None:
        self._all: list[Request] = []
        self.by_host: dict[str, list[Request]] = {}

    def __len__(self) -> int:
        return len(self._all)

    def add(self, request: Request) -> None:
        for ranking in (self._all, self.by_host.setdefault(request.peer.host, [])):
            insort(ranking, request, key=_rank)

    def remove(self, request: Request) -> None:
        own = self.by_host[request.peer.host]
        for ranking in (self._all, own):
            del ranking[bisect_left(ranking, request.rank, key=_rank)]
        if not own:
            del self.by_host[request.peer.host]

    def first(self, host: str | None = None) -> Request | None:
        """Returns the request to serve next, of all or of one host's, without removing it."""
        ranking = self._all if host is None else self.by_host.get(host)
        return ranking[-1] if ranking else None
