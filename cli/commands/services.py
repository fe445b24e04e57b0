"""The commands about this machine: `serve`, `materialize`, `broker` and `doctor`."""

from contextlib import suppress
from typing import Annotated

import typer

from tracelake.cli.options import Common, Host
from tracelake.cli.printing import print_json, say
from tracelake.core.display import counted, note
from tracelake.core.errors import TracelakeError
from tracelake.core.process import stop_on_sigterm


def serve(
    common: Common,
    port: Annotated[int, typer.Option(min=0, max=65535, help="OTLP's own by default; 0 picks a free one.")] = 4318,
    host: Host = "127.0.0.1",
    query_seconds: Annotated[float, typer.Option(min=0.1, max=3600, help="The time limit for SQL.")] = 20,
    grpc_port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="For OTLP over gRPC. With the default --port, it is 4317.")
    ] = None,
) -> None:
    """Serve the dashboard, the JSON API, the live event stream and the OTLP receiver."""
    from tracelake.server import app

    def ready(url: str, grpc: str | None) -> None:
        otlp = f"{url}/v1/traces" + (f", or over gRPC to {grpc}" if grpc else "")
        common.answer(
            {"url": url, "grpc": grpc}, f"The dashboard is at {url}, and OTLP goes to {otlp}. Ctrl-C stops it."
        )

    stop_on_sigterm()
    with suppress(KeyboardInterrupt):
        app.serve(common.home.home, host, port, query_seconds, note, ready, grpc_port)


def materialize(
    common: Common,
    once: Annotated[bool, typer.Option("--once", help="Stop when the tables are up to date.")] = False,
    interval: Annotated[float, typer.Option(min=0.01, max=86400, help="Seconds between looks at the log.")] = 1,
    skip_gap: Annotated[
        bool, typer.Option("--skip-gap", help="Accept that the log has dropped unread records, and catch up once.")
    ] = False,
) -> None:
    """Keep the tables up to date with the log, and clean up. Any number may run at once."""
    stop_on_sigterm()
    if once or skip_gap:
        events = common.for_tables().materialize(skip_gap=skip_gap)
    else:
        events = common.for_tables().materialize_until_interrupted(interval)
    common.answer({"events": events}, f"{counted(events, 'event')}")


def broker(
    common: Common,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 9092,
) -> None:
    """Run a one-node Apache Kafka on loopback, with its data in the home. Needs Java 17 and Maven."""
    from tracelake.stream.home import Home
    from tracelake.stream.log.broker import Broker

    note("Starting Kafka. The first start fetches it from Maven Central.")
    stop_on_sigterm()
    try:
        with Broker(Home(common.home_path).path / "broker", port) as running:
            ready = f"Kafka is ready. Use it with --kafka {running.address}; Ctrl-C stops it."
            common.answer({"address": running.address}, ready)
            running.process.wait()
            raise TracelakeError(f"Kafka stopped; {running.output} says why")
    except KeyboardInterrupt:
        note("Kafka has stopped.")


def doctor(common: Common) -> None:
    """Say what this machine, the home's topics and its bucket lack, and the cure. Exits 1 if anything is lacking."""
    from tracelake.api.catalog import diagnose, diagnose_home

    diagnoses = list(diagnose())
    if common.kafka or common.lake_uri or (common.home_path / "locations.json").exists():
        diagnoses += diagnose_home(common.home_path, common.kafka, common.lake_uri)
    if common.as_json:
        print_json([{"ready": each.fault is None, **vars(each)} for each in diagnoses])
    else:
        for each in diagnoses:
            say(f"LACKING  {each.part}: {each.fault}" if each.fault else f"ready    {each.part}")
    if any(each.fault for each in diagnoses):
        raise typer.Exit(1)
