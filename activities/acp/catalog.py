"""The coding agents that Stretto knows by name, and what `acp:<id>[/<model>]` starts."""

import json
from dataclasses import dataclass, field

from stretto.activities.runtime.processes import child_env, expanded, find_program
from stretto.core.data.errors import StepError, suggest
from stretto.core.data.plain import Json
from stretto.core.data.secrets import Secrets
from stretto.core.data.settings import AcpAgent, Settings


@dataclass(frozen=True)
class Maker:
    """How one maker's agent is installed and started, and where it differs from the others."""

    command: str = ""
    install: str = ""
    variables: str = ""
    """The worker's variables that it gets, as patterns."""
    env: dict[str, str] = field(default_factory=dict)
    asking_env: dict[str, str] = field(default_factory=dict)
    asking_config: str | None = None
    """A variable that holds settings as JSON, to which `permission` is added."""
    asking_mode: str | None = None
    """These three make it ask before it acts. A policy only sees what is asked."""
    allowing_modes: dict[str, str] = field(default_factory=dict)
    """What replaces a mode in which a model, and not the policy, would approve its tools."""
    reports_cost: bool = False
    counts_last_request: tuple[str, ...] = ()
    """The releases whose token counts cover only the last of a turn's requests to its model."""
    settle: float = 0.1
    """Some agents end a turn before its last text is out. This many quiet seconds really end it."""
    notices: tuple[str, ...] = ()
    """How the warnings start that older releases send as if they were part of the answer."""


_NPM = "npm install -g "
_ANY_PROVIDER = "ANTHROPIC_API_KEY OPENAI_API_KEY OPENROUTER_API_KEY GEMINI_API_KEY"
# "*_*" covers other folders and the tools of MCP servers.
_ASK_FIRST = dict.fromkeys(["edit", "bash", "webfetch", "websearch", "*_*"], "ask")

BUILT_IN = {
    "claude": Maker(
        "claude-agent-acp",
        _NPM + "@agentclientprotocol/claude-agent-acp",
        "ANTHROPIC_* CLAUDE_CODE_OAUTH_TOKEN CLAUDE_CODE_DISABLE_* CLAUDE_CONFIG_DIR",
        env={"CLAUDE_CODE_DISABLE_AUTO_MEMORY": "1"},  # it would carry one prompt into the next
        asking_mode="default",
        allowing_modes={"auto": "default"},
        reports_cost=True,
        settle=0,
    ),
    "codex": Maker(
        "codex-acp",
        _NPM + "@agentclientprotocol/codex-acp",
        "OPENAI_API_KEY OPENAI_BASE_URL CODEX_*",
        asking_mode="read-only",
        allowing_modes={"agent": "workspace-write"},
        settle=0,
        notices=(
            "Model metadata for `",
            "Falling back from WebSockets",
            "Heads up: Long threads",
            "Context compacted",
            "Under-development features enabled",
        ),
    ),
    "gemini": Maker(
        "gemini --acp",
        _NPM + "@google/gemini-cli",
        "GEMINI_* GOOGLE_API_KEY GOOGLE_GEMINI_* GOOGLE_GENAI_* GOOGLE_CLOUD_*",
        asking_mode="default",
    ),
    "opencode": Maker(
        "opencode acp",
        _NPM + "@opencode/cli",
        f"OPENCODE_* {_ANY_PROVIDER}",
        asking_env={"OPENCODE_PERMISSION": json.dumps(_ASK_FIRST)},
        asking_config="OPENCODE_CONFIG_CONTENT",  # version 2 ignores the variable above
        reports_cost=True,
        counts_last_request=("0.", "1."),
    ),
    "copilot": Maker("copilot --acp", _NPM + "@github/copilot", "COPILOT_*"),
    "cline": Maker("cline --acp", _NPM + "cline", "CLINE_*"),
    "auggie": Maker(
        "auggie --acp",
        _NPM + "@augmentcode/auggie",
        "AUGMENT_*",
        env={"AUGMENT_DISABLE_AUTO_UPDATE": "1"},
    ),
    "qwen": Maker(
        "qwen --acp",
        _NPM + "@qwen-code/qwen-code",
        "QWEN_* DASHSCOPE_API_KEY",
        asking_mode="default",
    ),
    "kilo": Maker(
        "kilo acp",
        _NPM + "@kilocode/cli",
        "KILO_*",
        asking_env={"KILO_PERMISSION": json.dumps(_ASK_FIRST)},
    ),
    "cursor": Maker("cursor-agent acp", "see https://cursor.com/cli", "CURSOR_*"),
    "droid": Maker(
        "droid exec --output-format acp-daemon",
        _NPM + "droid",
        "FACTORY_*",
        env={"DROID_DISABLE_AUTO_UPDATE": "true", "FACTORY_DROID_AUTO_UPDATE_ENABLED": "false"},
    ),
}


@dataclass(frozen=True)
class Choice:
    """An agent, the model that it is to use, and the worker's settings for it."""

    name: str
    """As the user wrote it, such as `acp:claude/haiku`."""
    id: str
    model: str | None
    maker: Maker
    settings: AcpAgent

    @property
    def section(self) -> str:
        return f"[acp.{self.id}] in stretto.toml"

    def environment(self, secrets: Secrets) -> dict[str, str]:
        passed = [*self.maker.variables.split(), *self.settings.pass_env]
        given = child_env(self.settings.env, passed, secrets, self.section)
        if self.id == "codex" and (url := given.get("OPENAI_BASE_URL")):
            # It ignores that variable, and would send a gateway's key to OpenAI.
            given["CODEX_CONFIG"] = self._with("CODEX_CONFIG", given, {"openai_base_url": url})
        if self.settings.permission == "allow":
            return self.maker.env | given
        if name := self.maker.asking_config:
            given[name] = self._with(name, given, {"permission": _ASK_FIRST})
        own = {name: given[name] for name in self.settings.env}
        return self.maker.env | given | self.maker.asking_env | own

    def _with(self, variable: str, env: dict[str, str], fields: dict[str, Json]) -> str:
        try:
            return json.dumps(json.loads(env.get(variable) or "{}") | fields)
        except ValueError, TypeError:
            raise StepError(
                f"{self.name}: {variable} must be a JSON object without comments, since Stretto "
                f"adds `{next(iter(fields))}` to it. Correct it.",
                "config",
            ) from None


def choose(model: str, settings: Settings) -> Choice:
    agent, _, variant = model.removeprefix("acp:").partition("/")
    configured = settings.acp.get(agent, AcpAgent())
    if agent not in BUILT_IN and not configured.command:
        others = {*BUILT_IN, *settings.acp} - {agent}
        raise StepError(
            f'{model}: "{agent}" is not a built-in coding agent. '
            f"Give it a `command` under [acp.{agent}] in stretto.toml.{suggest(agent, others)}",
            "config",
        )
    return Choice(model, agent, variant or None, BUILT_IN.get(agent, Maker()), configured)


def command_for(model: str, settings: Settings, secrets: Secrets | None = None) -> list[str]:
    """The command that starts this model's agent. A `StepError` says how to get a missing one."""
    choice = choose(model, settings)
    secrets = secrets or Secrets()
    words = choice.settings.command or choice.maker.command.split()
    program, *arguments = (expanded(word, secrets, choice.section) for word in words)
    if found := find_program(program, settings.folder, choice.environment(secrets)):
        return [found, *arguments]
    remedy = (
        f"Install it, or correct `command` under {choice.section}."
        if choice.settings.command
        else f"Install it: {choice.maker.install}"
    )
    raise StepError(f'{model}: the worker has no program "{program}" to run. {remedy}', "config")


def reports_cost(model: str, settings: Settings) -> bool:
    """Whether a budget in USD can hold: the agent says what it costs, or `[prices]` does."""
    choice = choose(model, settings)
    declared = choice.settings.reports_cost
    return model in settings.prices or (choice.maker.reports_cost if declared is None else declared)


def in_real_workspace(model: str, settings: Settings) -> bool:
    """Whether a turn of this model is an effect: it works in a user's folder, and not in a copy."""
    agent = settings.acp.get(model.removeprefix("acp:").partition("/")[0])
    return model.startswith("acp:") and bool(agent and agent.workspace and not agent.isolate)
