"""Whether a server has Stretto's search attributes. It refuses a run that sets unknown ones."""

from datetime import timedelta

from temporalio.api.enums.v1 import IndexedValueType
from temporalio.api.operatorservice.v1 import ListSearchAttributesRequest
from temporalio.service import RPCError

from stretto.client.connection import Connection
from stretto.core.search import SEARCH_ATTRIBUTES


async def has_search_attributes(connection: Connection) -> bool:
    temporal = connection.temporal
    try:
        known = await temporal.operator_service.list_search_attributes(
            ListSearchAttributesRequest(namespace=temporal.namespace), timeout=timedelta(seconds=2)
        )
    except RPCError:  # not every account may ask
        return False
    keyword = IndexedValueType.INDEXED_VALUE_TYPE_KEYWORD
    return all(known.custom_attributes.get(name) == keyword for name in SEARCH_ATTRIBUTES)
