"""What calls depend on, as this worker's code and settings are now. Worked out once a run."""

import functools
from itertools import islice

from stretto.activities.runtime.call import Call
from stretto.activities.runtime.services import Services
from stretto.core.code import registry
from stretto.core.code.signatures import Signature
from stretto.core.data.errors import StepError
from stretto.core.data.plain import Json
from stretto.core.wire.reuse import BASE_URL, Basis, Lookup, Needs, short

_NAMED = 12
"""Each call's outcome holds its dependencies, so the farther ones share one name."""


class Today:
    def __init__(self, services: Services) -> None:
        self._settings = services.settings
        self.subject = functools.lru_cache(maxsize=4096)(self._subject)

    def basis(self, run_id: str, needs: Needs) -> Basis:
        return Basis.of(needs, (self.subject(run_id, s, needs.context) for s in needs.subjects))

    def _subject(self, run_id: str, subject: str, context: str) -> Basis:
        kind, _, name = subject.partition(":")
        return (
            self._model(name or self._settings.model or "")
            if kind == "model"
            else _code(name, context)
        )

    def _model(self, model: str) -> Basis:
        from stretto.activities.acp import in_real_workspace
        from stretto.activities.models.providers import base_url_of

        provider, _, name = model.partition(":")
        depends = {"its model": short(provider.removesuffix("-responses"), name)}
        if url := base_url_of(model, self._settings):
            depends[BASE_URL] = short(url)
        return Basis(
            depends=depends, effect=in_real_workspace(model, self._settings), known=bool(model)
        )


def _code(name: str, context: str) -> Basis:
    from stretto.core.code.dependencies import dependencies

    try:
        target = registry.find(name)
    except StepError:
        return Basis(effect=True, known=False)
    found = dependencies(target)
    parts = iter(found.parts.items())
    depends = dict(islice(parts, _NAMED))
    if rest := sorted(parts):
        depends["other code that it reaches"] = short(rest)
    if context and isinstance(target, Signature) and target.contexts:
        depends["the run's context"] = context
    return Basis(depends=depends, effect=not found.read_only)


async def look_up(request: Lookup, call: Call) -> Json:
    if named := request.tool:
        return call.services.catalog[named.step].as_tool(**named.model_dump(exclude={"step"})).plan
    for subject in request.subjects:
        try:
            registry.find(subject.removeprefix("code:"))
        except registry.DefinedElsewhere:  # only the worker that runs that flow can tell
            raise
        except StepError:
            continue
    today = call.services.get(Today)
    return {each: today.subject(request.asker, each, request.context) for each in request.subjects}
