"""The log on Apache Kafka: one topic of events, keyed by stream, and one that carries orders to workers."""

import logging
import os
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, TopicPartition
from kafka.admin import ConfigResource
from kafka.errors import (
    AuthorizationError,
    KafkaError,
    MessageSizeTooLargeError,
    RecordListTooLargeError,
    SaslAuthenticationFailedError,
    TopicAlreadyExistsError,
    UnknownTopicOrPartitionError,
    for_code,
)

from tracelake.core.errors import BadInput, LogGap, LogUnavailable
from tracelake.core.outages import Outages
from tracelake.stream.config import KEY_PASSWORD_VARIABLE, PASSWORD_VARIABLE, KafkaSettings
from tracelake.stream.log.base import MAX_BATCH_BYTES, Batch, Inbox, Log, Offsets, Record
from tracelake.stream.log.kafka_group import GroupMember
from tracelake.stream.log.kafka_topics import STAMPED, config_faults, topic_configs

_SHORT_RETENTION_MS = 2 * 3600 * 1000
_MATERIALIZER_SESSION_SECONDS = 10
_REFUSALS = AuthorizationError, SaslAuthenticationFailedError, MessageSizeTooLargeError, RecordListTooLargeError

logging.getLogger("kafka").addHandler(logging.NullHandler())


class KafkaLog(Log):
    def __init__(self, address: str, topic: str, settings: KafkaSettings, folder: Path, outages: Outages) -> None:
        """Certificate paths in `settings` are relative to `folder`."""
        self._outlast = partial(outages.outlast, "Kafka")
        self._address, self._topic, self._settings = address, topic, settings
        self._connection = _connection(address, settings, folder)
        self._clients, self._askers = ExitStack(), ExitStack()
        self._reading, self._replacing = threading.RLock(), threading.Lock()
        self._producer: Any = None
        self._lanes: dict[str, int] = {}
        self._outlast(self._connect)

    def _connect(self) -> None:
        try:
            with self._asking():
                self._ensure_topic(self._topic)
                self.name = self._identity(self._describe(self._topic))
        except BaseException:
            self.close()
            raise

    def append(self, records: Sequence[tuple[str, bytes]]) -> None:
        self._send([{"topic": self._topic, "key": key.encode(), "value": value} for key, value in records])

    def inbox(self, member: str, lease_seconds: float) -> Inbox:
        return self._join(self._task_topic, "workers", lease_seconds, reads=True)

    def deliver(self, orders: Sequence[tuple[str, bytes]]) -> None:
        # A worker names its own lane. A write to one that does not exist would wait for ever.
        if any(lane not in self._lanes for lane, _ in orders):
            described = self._outlast(self._asking()(partial(self._describe, self._task_topic)))
            self._lanes = {str(each): each for each in range(len(described["partitions"]))}
        known = ((self._lanes[lane], value) for lane, value in orders if lane in self._lanes)
        self._send([{"topic": self._task_topic, "partition": lane, "value": value} for lane, value in known])

    def share(self) -> Collection[int] | None:
        return self._materializers.partitions() or None

    def bounds(self) -> dict[int, range]:
        return self._outlast(self._bounds, is_quick=True)

    def _bounds(self) -> dict[int, range]:
        with self._asking():
            description = self._describe(self._topic)
            if self._identity(description) != self.name:
                raise LogGap(f"Kafka topic {self._topic} was deleted and made again while in use")
            parts = [TopicPartition(self._topic, index) for index in range(len(description["partitions"]))]
            first = self._consumer.beginning_offsets(parts, self._timeout_ms)
            end = self._consumer.end_offsets(parts, self._timeout_ms)
        return {part.partition: range(first[part], end[part]) for part in parts}

    def stamp_arrivals(self) -> None:
        if self._settings.create_topics and not self._is_stamped():
            with self._asking():
                self._admin.alter_configs([ConfigResource("TOPIC", self._topic, dict(STAMPED))])

    def offsets_at(self, time: datetime) -> dict[int, int]:
        if not self._is_stamped():
            cause = "keeps the times that writers give, as its message.timestamp.type is not LogAppendTime"
            raise BadInput(f"--since: {self._topic} {cause}; leave the option out, and `withdraw` what you doubt")
        bounds, wanted = self.bounds(), max(0, int(time.timestamp() * 1000))
        with self._asking():
            parts = {TopicPartition(self._topic, partition): wanted for partition in bounds}
            found = self._consumer.offsets_for_times(parts, self._timeout_ms)
        cut = {part.partition: first.offset if first else bounds[part.partition].stop for part, first in found.items()}
        # When the records that retention has removed arrived is not known, so none of them is vouched for.
        return {partition: 0 if offset == bounds[partition].start else offset for partition, offset in cut.items()}

    def topic_faults(self, *, has_machines: bool) -> dict[str, list[str]]:
        """By topic: what in its settings could lose an event or an order."""
        found = {}
        for topic in (self._topic, f"{self._prefix}.tasks", f"{self._prefix}.heartbeats"):
            with self._asking(), suppress(UnknownTopicOrPartitionError):
                replicas = min(len(each["replica_nodes"]) for each in self._describe(topic)["partitions"])
                is_events = topic == self._topic
                found[topic] = config_faults(
                    self._configs(topic),
                    replicas,
                    self._replicas_wanted(),
                    must_last=is_events,
                    must_stamp=is_events and has_machines,
                )
        return found

    def _replicas_wanted(self) -> int:
        # A cluster's own default is often 1, however many brokers it has.
        return self._settings.replication_factor or min(3, len(self._admin.describe_cluster()["brokers"]))

    def _is_stamped(self) -> bool:
        return STAMPED.items() <= self._configs(self._topic).items()

    def _configs(self, topic: str) -> dict[str, str]:
        with self._asking():
            described = self._admin.describe_configs([ConfigResource("TOPIC", topic)], config_filter="all")
        return {name: each["value"] for name, each in described["topic"][topic].items()}

    def read(self, start: Offsets, limit: int) -> Batch:
        return self._outlast(partial(self._read, start, limit))

    def _read(self, start: Offsets, limit: int) -> Batch:
        bounds = self.bounds()
        for partition, offset in start.items():
            if not (held := bounds[partition]).start <= offset <= held.stop:
                place = f"Kafka topic {self._topic}, partition {partition}"
                raise LogGap(f"{place} holds offsets {held.start} to {held.stop}, but {offset} is needed next")
        behind = [partition for partition, offset in start.items() if offset < bounds[partition].stop]
        with self._asking():
            ends = {TopicPartition(self._topic, partition): bounds[partition].stop for partition in behind}
            return self._fetch(start, ends, limit) if ends else Batch([], start)

    def close(self) -> None:
        self._retire(self._producer)
        self._drop_askers()
        self._clients.close()

    def _send(self, messages: Sequence[dict[str, Any]]) -> None:
        self._outlast(partial(self._send_once, messages), is_quick=True)

    def _send_once(self, messages: Sequence[dict[str, Any]]) -> None:
        with self._guarded():
            with self._replacing:
                producer = self._producer = self._producer or self._new_producer()
            try:
                sends = [producer.send(**message) for message in messages]
                producer.flush(2 * self._settings.timeout_seconds)
                # flush() also returns when sends have failed.
                for send in sends:
                    send.get(self._settings.timeout_seconds)
            except KafkaError:
                # A batch that expired leaves a gap in its sequence numbers, after which it may never send again.
                self._retire(producer)
                raise

    def _retire(self, producer: Any) -> None:
        with self._replacing:
            if producer is None or producer is not self._producer:
                return
            self._producer = None
        # By itself, close() raises and stays open while a batch is unsent.
        producer._sender.force_close()
        with suppress(KafkaError):
            producer.close(timeout=1)

    def _join(self, topic: str, role: str, session_seconds: float, *, reads: bool) -> GroupMember:
        group = f"{self._prefix}.{role}"
        join = partial(GroupMember, self._connection, topic, group, session_seconds, self._guarded, reads=reads)
        return self._outlast(self._guarded()(join))

    @cached_property
    def _materializers(self) -> GroupMember:
        member = self._join(self._topic, "materializers", _MATERIALIZER_SESSION_SECONDS, reads=False)
        self._clients.callback(member.close)
        return member

    @cached_property
    def _task_topic(self) -> str:
        topic = f"{self._prefix}.tasks"
        self._outlast(self._asking()(partial(self._ensure_topic, topic)))
        return topic

    @property
    def _prefix(self) -> str:
        return self._topic.rpartition(".")[0]

    def _fetch(self, start: Offsets, ends: dict[Any, int], limit: int) -> Batch:
        self._consumer.assign(list(ends))
        for part in ends:
            self._consumer.seek(part, start[part.partition])
        records: list[Record] = []
        reached, size, progressed = dict(start), 0, time.monotonic()
        while len(records) < limit and size < MAX_BATCH_BYTES:
            if all(reached[part.partition] >= end for part, end in ends.items()):
                break
            for messages in self._consumer.poll(100, limit - len(records)).values():
                records += [Record(each.partition, each.offset, each.value or b"") for each in messages]
                size += sum(len(each.value or b"") for each in messages)
                progressed = time.monotonic()
            # The position also passes offsets that hold no record, such as transaction markers.
            reached |= {part.partition: self._consumer.position(part, self._timeout_ms) for part in ends}
            if time.monotonic() - progressed > self._settings.timeout_seconds:
                raise LogUnavailable(f"Kafka at {self._address} stopped answering during a read")
        return Batch(records, reached)

    def _new_producer(self) -> Any:
        return KafkaProducer(
            **self._connection | {"request_timeout_ms": self._timeout_ms // 2},
            acks="all",
            enable_idempotence=True,
            batch_size=256 * 1024,
            linger_ms=50,
            max_block_ms=self._timeout_ms,
            delivery_timeout_ms=self._timeout_ms,
            allow_auto_create_topics=False,
        )

    @cached_property
    def _admin(self) -> Any:
        return self._askers.enter_context(KafkaAdminClient(**self._connection))

    @cached_property
    def _consumer(self) -> Any:
        consumer = KafkaConsumer(
            **self._connection,
            enable_auto_commit=False,
            auto_offset_reset="none",
            allow_auto_create_topics=False,
            fetch_max_wait_ms=10,
        )
        self._askers.callback(consumer.close, autocommit=False, timeout_ms=1000)
        return consumer

    @property
    def _timeout_ms(self) -> int:
        return 1000 * self._settings.timeout_seconds

    def _ensure_topic(self, topic: str) -> None:
        try:
            self._describe(topic)
        except UnknownTopicOrPartitionError:
            if not self._settings.create_topics:
                place = f"Kafka at {self._address}"
                raise BadInput(f"{place} has no topic {topic}, and kafka.create_topics is off") from None
            replicas = self._replicas_wanted()
            partitions, retention_ms = {
                # Nothing may expire before the lake has it.
                "events": (self._settings.partitions, -1),
                "tasks": (self._settings.task_partitions, _SHORT_RETENTION_MS),
                "heartbeats": (1, _SHORT_RETENTION_MS),
            }[topic.rpartition(".")[2]]
            configs = topic_configs(replicas, retention_ms)
            layout = {"num_partitions": partitions, "replication_factor": replicas, "configs": configs}
            try:
                self._admin.create_topics({topic: layout}, wait_for_metadata=True)
            except TopicAlreadyExistsError:
                self._admin.wait_for_topics([topic])

    def _describe(self, topic: str) -> dict[str, Any]:
        description: dict[str, Any] = self._admin.describe_topics([topic])[0]
        if description["error_code"]:
            raise for_code(description["error_code"])(topic)
        return description

    def _identity(self, description: dict[str, Any]) -> str:
        return f"kafka-{self._topic}-{description.get('topic_id')}"

    @contextmanager
    def _asking(self) -> Iterator[None]:
        """Around the consumer and the admin client. One that failed may go on asking a broker that leads no more."""
        with self._reading:
            try:
                with self._guarded():
                    yield
            except LogUnavailable:
                self._drop_askers()
                raise

    def _drop_askers(self) -> None:
        for name in ("_admin", "_consumer"):
            vars(self).pop(name, None)
        with suppress(KafkaError, OSError):
            self._askers.close()

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except (KafkaError, OSError) as error:
            failure = LogUnavailable(f"Kafka at {self._address} is not available: {error}")
            failure.can_pass = not isinstance(error, _REFUSALS)
            raise failure from error


def _connection(address: str, settings: KafkaSettings, folder: Path) -> dict[str, Any]:
    if settings.sasl_mechanism and PASSWORD_VARIABLE not in os.environ:
        raise BadInput(f"kafka.sasl_mechanism is set, so {PASSWORD_VARIABLE} must hold the password")
    files = {
        "ssl_cafile": settings.ca_file,
        "ssl_certfile": settings.certificate_file,
        "ssl_keyfile": settings.key_file,
    }
    paths = {option: folder / file for option, file in files.items() if file}
    if missing := [path for path in paths.values() if not path.is_file()]:
        raise BadInput(f"{missing[0]}: no such certificate or key file")
    return {option: str(path) for option, path in paths.items()} | {
        "bootstrap_servers": address.split(","),
        "client_id": "tracelake",
        "bootstrap_timeout_ms": 1000 * min(settings.timeout_seconds, 10),
        "request_timeout_ms": 1000 * settings.timeout_seconds,
        "reconnect_backoff_max_ms": 1000,
        # The client does not always notice by itself that a partition has another leader.
        "metadata_max_age_ms": 1000 * settings.timeout_seconds,
        "security_protocol": settings.security_protocol,
        "sasl_mechanism": settings.sasl_mechanism,
        "sasl_plain_username": settings.username,
        "sasl_plain_password": os.environ.get(PASSWORD_VARIABLE),
        "ssl_password": os.environ.get(KEY_PASSWORD_VARIABLE),
    }
