"""An evaluation as one HTML page, which loads nothing and runs nothing."""

import html
import math
from collections.abc import Iterable
from importlib.resources import files
from string import Template

from stretto.cli.commands.evaluating.report import HEADER, figures, said, sections, verdicts
from stretto.cli.output import counted, printable
from stretto.client.evaluation.scoring import Evaluation, ScoredCase
from stretto.core.data.plain import as_text
from stretto.core.wire.trials import TrialResult

_WIDE, _HIGH = 620, 240


def page(found: Evaluation) -> str:
    header = ["case", "expected", *(each.name for each in found.variants)]
    cases = [
        f"<details{' open' * (min(some[0].scores) < 1)}><summary>{heading}</summary>"
        f"{_table(header, (_cells(case, found.field) for case in some))}</details>"
        for heading, some in sections(found).items()
    ]
    return Template((files("stretto.bundled") / "evaluation.html").read_text("utf-8")).substitute(
        title=_text(f"{found.step} on {counted(len(found.cases), 'case')}"),
        variants=_table(HEADER, (map(_text, row) for row in figures(found))),
        verdicts="".join(f"<p>{_text(each)}</p>" for each in verdicts(found)),
        plot=_plot(found),
        cases="\n".join(cases),
    )


def _cells(case: ScoredCase, field: str | None) -> Iterable[str]:
    yield f"<small>{_text(case.name)}</small><div>{_text(case.input)}</div>"
    yield "" if case.expected is None else f"<div>{_text(as_text(case.expected))}</div>"
    for samples in case.samples.values():
        yield "".join(
            f'<div data-mark="{_mark(each)}">{_text(said(each, field))}</div>' for each in samples
        )


def _mark(sample: TrialResult) -> str:
    word = {1.0: "right", 0.0: "wrong"}.get(sample.score or 0, f"{sample.score:.0%}")
    return "failed" if sample.error else word


def _table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    body = "\n".join(f"<tr><td>{'<td>'.join(row)}" for row in rows)
    return f"<table><thead><tr><th>{'<th>'.join(map(_text, header))}<tbody>{body}</table>"


def _plot(found: Evaluation) -> str:
    """A variant without a price stands at nought, and says so."""
    most = max(each.cost_usd or 0 for each in found.variants)
    if most:  # so that each quarter of the axis is a round sum
        unit = 10 ** math.floor(math.log10(most))
        most = next(unit * n for n in (2, 4, 6, 8, 10) if unit * n >= most)
    floor = min(4, int(5 * min(each.low for each in found.variants))) / 5

    def y(score: float) -> float:
        return round(_HIGH * (1 - score) / (1 - floor), 1)

    drawn = []
    for share in (0, 0.25, 0.5, 0.75, 1):
        at = y(score := floor + share * (1 - floor))
        drawn.append(f'<path d="M0 {at}h{_WIDE}"/>')
        drawn.append(f'<text x="-8" y="{at}" text-anchor="end">{score:.0%}</text>')
        if most:
            drawn.append(f'<text x="{share * _WIDE}" y="{_HIGH + 18}">${share * most:,g}</text>')
    taken = -99.0
    for each in sorted(found.variants, key=lambda each: -each.score):
        x = _WIDE * (each.cost_usd or 0) / (most or 1)
        taken = max(y(each.score), taken + 15)
        side, anchor = (-10, "end") if x > _WIDE / 2 else (10, "start")
        drawn.append(
            f'<g><path d="M{x} {y(each.low)}V{y(each.high)}"/>'
            f'<circle cx="{x}" cy="{y(each.score)}" r="5"/>'
            f'<text x="{x + side}" y="{taken}" text-anchor="{anchor}">'
            f"{_text(each.name)}{' (cost unknown)' * (each.cost_usd is None)}</text></g>"
        )
    return "\n".join(drawn)


def _text(text: str) -> str:
    return html.escape(printable(text))
