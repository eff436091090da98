"""The search attributes by which Temporal can list runs. A server need not have them."""

from temporalio.common import SearchAttributeKey, SearchAttributePair, TypedSearchAttributes

BY_PROJECT = SearchAttributeKey.for_keyword("StrettoProject")
BY_STEP = SearchAttributeKey.for_keyword("StrettoStep")
BY_STATE = SearchAttributeKey.for_keyword("StrettoState")
"""Is "waiting" while an approval is open, and else unset: `ExecutionStatus` tells the rest."""

SEARCH_ATTRIBUTES = (BY_PROJECT.name, BY_STEP.name, BY_STATE.name)


def searchable(project: str, step: str) -> TypedSearchAttributes:
    return TypedSearchAttributes(
        [SearchAttributePair(BY_PROJECT, project), SearchAttributePair(BY_STEP, step)]
    )
