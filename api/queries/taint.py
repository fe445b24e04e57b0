"""The view `tainted_policies` walks a step at a time, and a page would ask it several times."""

import pyarrow as pa

from tracelake.core.recent import Recent
from tracelake.lakehouse.query import Snapshot

_known = Recent[tuple[str, ...], tuple[pa.Table]](2)


def bind_tainted(snapshot: Snapshot) -> None:
    """Queries of this snapshot then read its rows as they were last worked out, unless those may have changed."""
    key = snapshot.files_of("withdrawals", "stored_policies", "stored_updates", "stored_samples")
    if not (found := _known.get(key)):
        _known.add(key, found := (snapshot.relation("FROM tainted_policies").to_arrow_table(),))
    snapshot.stand_in("tainted_policies", found[0])
