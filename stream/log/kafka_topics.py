"""The settings of a topic that loses nothing: those that tracelake gives its own, and what it asks of a user's."""

from collections.abc import Mapping

STAMPED = {"message.timestamp.type": "LogAppendTime"}
_WEEK_MS = 7 * 86_400_000
_BATCH_BYTES = 2**19


def topic_configs(replicas: int, retention_ms: int) -> dict[str, str]:
    """Each is set, since whatever is left out comes from the cluster's defaults."""
    # Only a closed segment expires, and by default one stays open for a week.
    return (
        STAMPED
        | ({"segment.ms": str(retention_ms // 2)} if retention_ms > 0 else {})
        | {
            # Compaction would keep one event a stream.
            "cleanup.policy": "delete",
            "retention.ms": str(retention_ms),
            "retention.bytes": "-1",
            "min.insync.replicas": str(min(2, replicas)),
            "unclean.leader.election.enable": "false",
        }
    )


def config_faults(
    configs: Mapping[str, str], replicas: int, replicas_wanted: int, *, must_last: bool, must_stamp: bool
) -> list[str]:
    in_sync, age = int(configs["min.insync.replicas"]), int(configs["retention.ms"])
    wanted = topic_configs(replicas, -1)
    risks = {
        "cleanup.policy": configs["cleanup.policy"] != "delete" and "compaction drops or refuses records",
        "retention.ms": must_last and 0 <= age < _WEEK_MS and "events expire if the tables fall that far behind",
        "retention.bytes": must_last and int(configs["retention.bytes"]) >= 0 and "a burst can push out unread events",
        "min.insync.replicas": (in_sync < min(2, replicas) and "a confirmed write can be lost with one broker")
        or (in_sync > replicas and "there are fewer replicas than that"),
        "unclean.leader.election.enable": configs.get("unclean.leader.election.enable") == "true"
        and "a replica that lacks confirmed writes can take over",
        "message.timestamp.type": must_stamp
        and not STAMPED.items() <= configs.items()
        and "`machine revoke --since` cannot work",
    }
    faults = [f"{name} is {configs[name]}, so {risk}; set it to {wanted[name]}" for name, risk in risks.items() if risk]
    if int(configs["max.message.bytes"]) < _BATCH_BYTES:
        faults.append(f"max.message.bytes is too small for large events; set it to at least {_BATCH_BYTES}")
    if replicas < replicas_wanted:
        faults.append(f"it has {replicas} replicas; give it {replicas_wanted}")
    return faults
