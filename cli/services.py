"""The commands about this machine: `serve`, `materialize`, `broker` and `doctor`."""

import signal
import time
from contextlib import suppress
from typing import Annotated

import typer

from tracelake.api.doctor import diagnose
from tracelake.cli.options import Common
from tracelake.cli.printing import note, print_json, say
from tracelake.core.errors import TracelakeError
from tracelake.stream.home import Home
from tracelake.stream.log.broker import Broker


def serve(
    common: Common,
    port: Annotated[int, typer.Option(min=0, max=65535, help="OTLP's own by default; 0 picks a free one.")] = 4318,
    host: Annotated[str, typer.Option(help="Any but a loopback address needs TRACELAKE_TOKEN.")] = "127.0.0.1",
    query_seconds: Annotated[float, typer.Option(min=0.1, max=3600, help="The time limit for SQL.")] = 20,
) -> None:
    """Serve the dashboard, the JSON API, the live event stream and the OTLP receiver."""
    from tracelake.server import app as server

    def ready(url: str) -> None:
        if common.as_json:
            print_json({"url": url})
        else:
            say(f"The dashboard is at {url}, and OTLP goes to {url}/v1/traces. Ctrl-C stops it.")

    _stop_on_sigterm()
    with suppress(KeyboardInterrupt):
        server.serve(common.lake.home, host, port, query_seconds, note, ready)


def materialize(
    common: Common,
    once: Annotated[bool, typer.Option("--once", help="Stop when the tables are up to date.")] = False,
    interval: Annotated[float, typer.Option(min=0.01, max=86400, help="Seconds between looks at the log.")] = 1,
    skip_gap: Annotated[
        bool, typer.Option("--skip-gap", help="Accept that the log has dropped unread records, and catch up once.")
    ] = False,
) -> None:
    """Keep the tables up to date with the log, and clean up. Any number may run at once."""
    from tracelake.lakehouse.lake import Lake
    from tracelake.lakehouse.materializer import log_to_events as ingestion
    from tracelake.lakehouse.upkeep import maintenance as upkeep
    from tracelake.lakehouse.watermarks import POSITION

    lake = Lake(common.lake.home, remembering=True)
    for gap in ingestion.skip_gap(lake, lake.home.log) if skip_gap else ():
        note(f"warning: {gap}")
    _stop_on_sigterm()
    if once or skip_gap:
        upkeep.keep_up(lake)
    else:
        with suppress(KeyboardInterrupt):
            said = None
            for news in upkeep.rounds(lake, shared=True):
                if news != said:
                    note(said := news)
                time.sleep(interval)
    events = lake.table("events").mark(POSITION)
    if common.as_json:
        print_json({"events": events})
    elif once or skip_gap:
        say(f"{events} events")


def broker(
    common: Common,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 9092,
) -> None:
    """Run a one-node Apache Kafka on loopback, with its data in the home. Needs Java 17 and Maven."""
    note("Starting Kafka. The first start fetches it from Maven Central.")
    _stop_on_sigterm()
    try:
        with Broker(Home(common.home_path).path / "broker", port) as running:
            if common.as_json:
                print_json({"address": running.address})
            else:
                say(f"Kafka is ready. Use it with --kafka {running.address}; Ctrl-C stops it.")
            running.process.wait()
            raise TracelakeError(f"Kafka stopped; {running.output} says why")
    except KeyboardInterrupt:
        note("Kafka has stopped.")


def doctor(common: Common) -> None:
    """Say what this machine lacks, and the cure. Exits 1 if it lacks anything."""
    diagnoses = list(diagnose())
    if common.as_json:
        print_json([{"ready": each.fault is None, **vars(each)} for each in diagnoses])
    else:
        for each in diagnoses:
            say(f"LACKING  {each.part}: {each.fault}" if each.fault else f"ready    {each.part}")
    if any(each.fault for each in diagnoses):
        raise typer.Exit(1)


def _stop_on_sigterm() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
