"""How a function step that pays for models by itself says what it used."""

from pydantic import Field, ValidationError

from stretto.core.data.errors import DefinitionError, problems
from stretto.core.data.plain import Data


class Reading(Data):
    model: str
    input_tokens: int | None = Field(ge=0)
    output_tokens: int | None = Field(ge=0)
    cached_tokens: int = Field(ge=0)
    cost_usd: float | None = Field(ge=0, allow_inf_nan=False)


class Meter:
    """Given to a `@step` function that has a parameter of this type.

    Like a model call, such a function is not started once a budget is used up.
    """

    def __init__(self) -> None:
        self.readings: list[Reading] = []

    def add(
        self,
        model: str,
        input_tokens: int | None = 0,
        output_tokens: int | None = 0,
        *,
        cached_tokens: int = 0,
        cost_usd: float | None = None,
    ) -> None:
        """Count this usage, even if the function then fails. Any thread may call it.

        Without `cost_usd` it is priced as `provider:model`. `input_tokens` includes cached ones.
        """
        try:
            reading = Reading(
                model=model,
                input_tokens=input_tokens,
                output_tokens=output_tokens,
                cached_tokens=cached_tokens,
                cost_usd=cost_usd,
            )
        except ValidationError as error:
            raise DefinitionError(f"Meter.add: {'; '.join(problems(error))}") from None
        self.readings.append(reading)
