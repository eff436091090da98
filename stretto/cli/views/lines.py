"""A run's events as a log for people."""

from collections.abc import Iterator

from stretto.cli.output import one_line, printable
from stretto.cli.views import words
from stretto.client.approvals import commands, files_of
from stretto.core.data.plain import as_text
from stretto.core.wire import events

_LONG = 100


class Log:
    """Streamed text comes in whole lines, so that parallel calls don't garble each other."""

    def __init__(self, id: str) -> None:
        self._id = id
        self._unended: dict[str, str] = {}

    def lines(self, event: events.Event) -> Iterator[str]:
        lead = f"{event.time.astimezone():%H:%M:%S} {one_line(event.path)}"
        for text in self._text(event):
            yield f"{lead} │ {printable(text)}"
        if said := self._said(event):
            yield f"{lead}: {one_line(said)}"

    def _text(self, event: events.Event) -> list[str]:
        match event:
            case events.TextDelta():
                *whole, rest = (self._unended.get(event.call, "") + event.text).split("\n")
                if len(rest) > _LONG:
                    start, _, rest = rest.rpartition(" ") if " " in rest else (rest, "", "")
                    whole.append(start)
                self._unended[event.call] = rest
                return [line.rstrip() for line in whole if line.strip()]
            case events.TextVoid() | events.CallFinished() | events.ToolStarted():
                rest = self._unended.pop(event.call or "", "")
                return [rest] if rest.strip() else []
        return []

    def _said(self, event: events.Event) -> str | None:
        match event:
            case events.RunStarted():
                return f"run {event.id} {'resumed' if event.resumed else 'started'}"
            case events.RunFinished(result=result):
                why = f": {result.error.message}" if result.error else ""
                return f"run {self._id} {event.status}{why}"
            case events.StepStarted():
                return "started"
            case events.StepFinished():
                told = words.figures(event.duration_ms / 1000, event.usage)
                return f"{'resumed' if event.resumed else event.status} ({told})"
            case events.StageSkipped():
                return f"skipped {event.name}"
            case events.StageFinished() if event.selected_case:
                return f"took the branch {event.selected_case}"
            case events.AttemptFinished():
                return f"{event.step} {event.outcome}"
            case events.RowFinished():
                return f"row {event.key} {event.status}"
            case events.CallFinished(status="failed") if event.error:
                return f"try {event.attempt} failed: {event.error.message}"
            case events.Compacted():
                return "summarised its older turns"
            case events.TextVoid():
                return "the text above is void"
            case events.ToolStarted():
                return f"uses {event.tool} {as_text(event.arguments or '')}"
            case events.ToolFinished(is_error=True):
                return f"{event.tool} gave an error"
            case events.BackgroundStarted():
                return f"{event.task_id} started in the background"
            case events.BackgroundFinished():
                return f"{event.task_id} {event.status}"
            case events.ApprovalRequested(approval=request):
                what = "asks" if request.kind == "question" else "needs an approval"
                shown = as_text(request.input) + files_of(request)
                return f"{what} ({commands(self._id, request)[0]}) for: {shown}"
            case events.ApprovalResolved(timed_out=True):
                return "got no answer in time"
            case events.ApprovalResolved() if event.value is not None:
                return f"was given {as_text(event.value)}"
            case events.ApprovalResolved():
                return "approved" if event.approved else f"denied {event.reason}"
            case events.AnswerRefused():
                return f"refused an answer: {event.problem}"
            case events.MessageDelivered():
                return f"is told: {event.text}"
            case events.MessageUnread():
                return f"no agent came to read: {event.text}"
            case events.ApprovalWithdrawn():
                return "no longer needs an approval"
        return None
