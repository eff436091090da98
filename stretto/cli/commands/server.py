"""`stretto server`."""

from dataclasses import asdict, fields
from typing import Annotated

from cyclopts import App, Parameter

from stretto.cli.failures import FAILED
from stretto.cli.options import JsonFlag
from stretto.cli.output import emit, emit_json, note
from stretto.core.data.settings import default_home
from stretto.workers.local_server.server import (
    ServerInfo,
    ensure_server,
    server_status,
    stop_server,
)

OpenFlag = Annotated[bool, Parameter(help="Let in every account of this machine.")]

server = App(name="server", help="The local Temporal server. Its data is in STRETTO_HOME.")


@server.command(sort_key=0)
def start(*, open: OpenFlag = False, json: JsonFlag = False) -> None:
    """Start it, unless it is up. Any command that needs it does so too."""
    _show(ensure_server(default_home(), open=open), json)


@server.command(sort_key=1)
def status(*, json: JsonFlag = False) -> int:
    """Print its address, its web UI and who gets in. Exits with 1 if it is not up."""
    if info := server_status(default_home()):
        _show(info, json)
        return 0
    note("The local server is not running. To start it: stretto server start")
    if json:
        emit_json({field.name: None for field in fields(ServerInfo)})
    return FAILED


@server.command(sort_key=2)
def stop() -> None:
    """Stop it. Runs are kept."""
    stopped = stop_server(default_home())
    note("Stopped the local server. Runs are kept." if stopped else "No local server was running.")


def _show(info: ServerInfo, json: bool) -> None:
    facts = {**asdict(info), "home": str(default_home())}
    if json:
        emit_json(facts)
    else:
        emit("\n".join(f"{name:<11}{value}" for name, value in facts.items()))
