"""The requests that wait for one key."""

from bisect import bisect_left, insort
from operator import attrgetter

from tunefleet.fleet.tracker.records import Request

_rank = attrgetter("rank")


class RequestQueue:
    """Sorted with the next request last, so that a grant costs the same however many wait."""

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
        ranking = self._all if host is None else self.by_host.get(host)
        return ranking[-1] if ranking else None
