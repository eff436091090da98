"""Whether a resumed workflow is still working through its journal, or has come to rest."""

from collections.abc import Callable

from temporalio import workflow

from stretto.workflows.runtime.open_work import OpenWork


class Motion:
    def __init__(self, open_work: OpenWork) -> None:
        self._open_work = open_work
        self.holds: list[Callable[[], bool]] = []
        """While one is true, no call is answered: it is for something that may have come first."""
        self.answering: Callable[[], bool] = lambda: False
        self.steps = 0
        """How many have started."""
        self.undecided = 0
        """How many wait for rest, and will then move on."""
        self.came = self.left = 0
        """How many agents and children have begun that wait, and how many have ended it."""

    def is_held(self) -> bool:
        return any(hold() for hold in self.holds)

    def is_idle(self) -> bool:
        return not (self.answering() or self.is_held())

    async def settles(self) -> bool:
        """Like `comes_to_rest`, once no branch is left that rest itself would set going."""
        await workflow.wait_condition(lambda: not self.undecided)
        return await self.comes_to_rest() and not self.undecided

    async def comes_to_rest(self, unless: Callable[[], bool] = lambda: False) -> bool:
        """Waits until nothing is answered or open. False if other code was woken at that moment."""
        await workflow.wait_condition(lambda: self.is_idle() and (not self._open_work or unless()))
        if unless():
            return False
        steps = self.steps
        await workflow.wait_condition(lambda: True)
        return steps == self.steps and self.is_idle() and not self._open_work
