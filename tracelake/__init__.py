"""Train and evaluate defensive-security agents on an event log. Start with `tracelake.open`."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tracelake.api.client import Client
    from tracelake.api.environments import Env
    from tracelake.core.progress import Progress


def open(
    path: str | os.PathLike[str] | None = None,
    *,
    kafka: str | None = None,
    lake: str | None = None,
    environments: "Env | list[Env] | tuple[Env, ...]" = (),
    progress: "Progress | None" = None,
    note: Callable[[str], None] | None = None,
) -> "Client":
    """The home at `path`, by default TRACELAKE_HOME or .tracelake. It is made if there is none.

    `kafka` and `lake` are as the commands' options. `environments` are those that its episodes name and that are not
    installed. `progress` takes the place of the progress bars, and `note` of the warnings on standard error.
    """
    # Every module of the package passes through this file, so it imports nothing until it is called.
    from tracelake.api.client import Client

    client = Client(path, kafka or os.environ.get("TRACELAKE_KAFKA"), lake, progress, note)
    for each in environments if isinstance(environments, list | tuple) else [environments]:
        client.add_environment(each)
    return client
