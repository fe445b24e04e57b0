"""Removing the files that no recent version of a table uses."""

from collections.abc import Callable
from posixpath import basename

from tracelake.core.leases import Lease
from tracelake.lakehouse.table import Table, until_done


def vacuum(newest: Callable[[], Table], lease: Lease, keep_hours: int, *, everything: bool = False) -> int:
    """Returns the bytes freed. With `everything`, only the newest version stays readable."""
    table = newest()
    with table.guarded():
        sizes = {name: size for name, size in table.storage.sizes().items() if name.startswith("part-")}
        if everything:
            unused = sizes.keys() - _names(table)
        else:
            expired = table.handle().vacuum(keep_hours, dry_run=True, enforce_retention_duration=False, full=True)
            unused = sizes.keys() & map(basename, expired)
    if not unused:
        return 0

    def fence() -> bool:
        # A writer that has stalled may yet commit one of those files. A change of properties makes its commit fail.
        retention = f"interval {keep_hours} hours"
        properties = {"delta.logRetentionDuration": retention, "delta.deletedFileRetentionDuration": retention}
        with (current := newest()).guarded():
            current.handle().alter.set_table_properties(properties)
        return True

    until_done(fence)
    unused -= _names(newest())
    # After a power cut the old files might be the only ones.
    table.storage.sync()
    lease.confirm()
    for name in unused:
        lease.check()
        table.storage.remove(name)
    return sum(sizes[name] for name in unused)


def _names(table: Table) -> set[str]:
    return {basename(file) for file in table.files()}
