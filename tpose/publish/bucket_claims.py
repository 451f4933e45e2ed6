"""Claims on a target in a bucket.

A run's claim is the object `.tpose-run-TOKEN` in the target. The run that wins also writes the
*mark*, `.tpose-run`, and writes it again as its heartbeat. The mark outlasts the claim where work
is kept for `--resume`, and says that the objects around it are an unfinished target.
"""

from __future__ import annotations

from tpose.core.model import join, leaf, parent
from tpose.publish.claims import Claim, Owner
from tpose.storage.bucket.store import Remote

MARK = ".tpose-run"
_CLAIM = f"{MARK}-"


class BucketClaim(Claim):
    """A claim on the target that lies at the key `top` of a store."""

    def __init__(self, store: Remote, top: str, label: str, beat: float, silence: float) -> None:
        super().__init__(label, beat, silence)
        self._bucket, self._top, self.mark = store, top, join(top, MARK)

    def is_claim(self, key: str) -> bool:
        """Whether an object is any run's claim on this target."""
        return parent(key) == self._top and leaf(key).startswith(_CLAIM)

    def _key(self, token: str) -> str:
        return join(self._top, _CLAIM + token)

    def _store(self) -> None:
        self._bucket.put(self._key(self.token), self.record())

    def _others(self) -> dict[str, Owner]:
        names = (name for name, _ in self._bucket.children(self._top) or ())
        tokens = {name.removeprefix(_CLAIM) for name in names if name.startswith(_CLAIM)}
        found = {}
        for token in tokens - {self.token}:
            record = bytes(self._bucket.get(self.mark) or b"")
            if token.encode() not in record:  # that run has given no heartbeat yet
                record = bytes(self._bucket.get(self._key(token)) or b"")
            found[token] = self.owner_of(record)
        return found

    def _remove(self, token: str) -> None:
        self._bucket.delete([self._key(token)])

    def _is_stored(self) -> bool:
        # A mark of another run shows that it is at work, even if that run has stored no claim.
        has_mark = self.token.encode() in bytes(self._bucket.get(self.mark) or b"")
        return has_mark and self._bucket.get(self._key(self.token)) is not None

    def _heartbeat(self) -> None:
        self._bucket.put(self.mark, self.record())
