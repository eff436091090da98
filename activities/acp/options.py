"""Sets a new session's model, mode and options. What can't be set is an error."""

from acp import RequestError

from stretto.activities.acp.catalog import Choice
from stretto.activities.acp.failures import detail_of
from stretto.activities.acp.process import AgentProcess
from stretto.core.data.errors import StepError, suggest
from stretto.core.data.plain import Json, as_text

_TUNING = ("thought_level", "model_config", "speed")
"""A plan may set these categories. Others, such as the mode, can loosen permissions."""


def for_claude_code(limits: dict[str, Json], choice: Choice) -> dict[str, Json]:
    """Of the limits in an agent's file, those that Claude Code takes. None can loosen anything."""
    if choice.id != "claude":
        raise StepError(
            f"{choice.name} can't keep to the agent's `{next(iter(limits))}`. "
            "Remove that field, or use acp:claude.",
            "config",
        )
    if "permissionMode" in limits and choice.settings.permission == "allow":
        raise StepError(
            f"the agent has `permissionMode: {limits['permissionMode']}`, but `permission` under "
            f"{choice.section} allows everything. Change one of them.",
            "config",
        )
    return {name: limits[name] for name in limits.keys() & {"tools", "disallowedTools", "maxTurns"}}


async def configure(
    process: AgentProcess, session: dict[str, Json], options: dict[str, Json]
) -> None:
    """`session` is the answer to `session/new`."""
    choice = process.choice
    of_session = {"sessionId": session["sessionId"]}
    offered = session.get("configOptions") or []

    switch: Json = next((o for o in offered if "mode" in (o.get("category"), o["id"])), {})
    now = (session.get("modes") or {}).get("currentModeId") or switch.get("currentValue", "")
    allowing = choice.settings.permission == "allow"
    mode = choice.maker.allowing_modes.get(now) if allowing else choice.maker.asking_mode
    if mode and mode != now and session.get("modes"):
        await process.set_up("session/set_mode", {**of_session, "modeId": mode})
    elif mode and mode != now and switch:
        await _select(process, of_session, switch, mode)

    older = session.get("models") or {}
    selector = next((o for o in offered if "model" in (o.get("category"), o["id"])), None)
    if choice.model and selector:
        offered = await _select(process, of_session, selector, choice.model)
    elif choice.model:
        known = [listed["modelId"] for listed in older.get("availableModels") or []]
        try:
            await process.set_up("session/set_model", {**of_session, "modelId": choice.model})
        except RequestError as error:
            raise _refused(process, "model", choice.model, detail_of(error), known) from None

    tunable = {option["id"]: option for option in offered if option.get("category") in _TUNING}
    for name, value in options.items():
        if name not in tunable:
            raise StepError(
                f'{choice.name} has no option "{name}" that a step may set. '
                f"Take it out of `options`.{suggest(name, tunable)}",
                "config",
            )
        await _select(process, of_session, tunable[name], as_text(value))


async def _select(
    process: AgentProcess, of_session: dict[str, Json], option: dict[str, Json], wanted: str
) -> list[dict[str, Json]]:
    """Returns the options that are on offer afterwards."""
    name = option["id"]
    listed = [one for group in option.get("options", []) for one in group.get("options", [group])]
    known = [one["value"] for one in listed]
    by_name = (one["value"] for one in listed if one.get("name", "").lower() == wanted.lower())
    value = wanted if wanted in known else next(by_name, wanted)  # else maybe an alias of its own
    try:
        change = {**of_session, "configId": name, "value": value}
        offered = (await process.set_up("session/set_config_option", change)).get("configOptions")
    except RequestError as error:
        raise _refused(process, name, wanted, detail_of(error), known) from None
    now = next((o["currentValue"] for o in offered or [] if o["id"] == name), value)
    about = next((f"{now} {o.get('description')}" for o in listed if o["value"] == now), "")
    # An unlisted alias, such as "opus", may also mean what was selected anyway.
    understood = now != option["currentValue"] or value.lower() in about.lower()
    if now != value and (value in known or not understood):
        raise _refused(process, name, wanted, f'it stayed with "{now}"', known)
    return offered or []


def _refused(process: AgentProcess, name: str, value: str, why: str, known: list[str]) -> StepError:
    remedy = suggest(value, known) or " Leave it out, and set it in the agent's own configuration."
    return StepError(
        f'{process.choice.name}: its {name} can\'t be set to "{value}" ({why}).{remedy}', "config"
    )
