"""The search attributes by which Temporal can list runs. A server need not have them."""

from datetime import timedelta

from temporalio.api.enums.v1 import IndexedValueType
from temporalio.api.operatorservice.v1 import ListSearchAttributesRequest
from temporalio.client import Client
from temporalio.common import SearchAttributeKey, SearchAttributePair, TypedSearchAttributes
from temporalio.service import RPCError

BY_PROJECT = SearchAttributeKey.for_keyword("StrettoProject")
BY_STEP = SearchAttributeKey.for_keyword("StrettoStep")
BY_STATE = SearchAttributeKey.for_keyword("StrettoState")
"""Is "waiting" while an approval is open, and else unset: `ExecutionStatus` tells the rest."""

SEARCH_ATTRIBUTES = (BY_PROJECT.name, BY_STEP.name, BY_STATE.name)


def searchable(project: str, step: str) -> TypedSearchAttributes:
    return TypedSearchAttributes(
        [SearchAttributePair(BY_PROJECT, project), SearchAttributePair(BY_STEP, step)]
    )


async def has_search_attributes(temporal: Client) -> bool:
    try:
        known = await temporal.operator_service.list_search_attributes(
            ListSearchAttributesRequest(namespace=temporal.namespace), timeout=timedelta(seconds=2)
        )
    except RPCError:  # not every account may ask
        return False
    keyword = IndexedValueType.INDEXED_VALUE_TYPE_KEYWORD
    return all(known.custom_attributes.get(name) == keyword for name in SEARCH_ATTRIBUTES)
