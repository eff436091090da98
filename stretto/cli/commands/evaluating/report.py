"""What an evaluation or a tuning found, in words."""

from typing import Any

from stretto.cli.output import counted, dollars, emit, emit_json, emit_table, one_line
from stretto.client.evaluation.comparing import part
from stretto.client.evaluation.scoring import Evaluation, ScoredCase
from stretto.client.evaluation.tuning import Tuning
from stretto.core.data.plain import as_text
from stretto.core.wire.trials import TrialResult

HEADER = ("variant", "score", "95% interval", "failed", "cost", "paid now", "latency")
_SHOWN, _WIDTH = 10, 160


def report(found: Evaluation | Tuning, step: Any, *, json: bool) -> None:
    if json:
        emit_json(found)
    elif isinstance(found, Tuning):
        _tuning(found, step)
    else:
        _evaluation(found)


def figures(found: Evaluation) -> list[list[str]]:
    return [
        [
            *(each.name, f"{each.score:.1%}", f"{each.low:.1%} to {each.high:.1%}"),
            *(f"{each.failed:,}", dollars(each.cost_usd), dollars(each.paid_usd)),
            f"{each.seconds:.2f} s",
        ]
        for each in found.variants
    ]


def verdicts(found: Evaluation) -> list[str]:
    best = next(each for each in found.variants if each.p_value is None)
    return [
        f"{each.name} is {100 * (best.score - each.score):.1f} points below {best.name}, which is "
        f"{'within chance' if each.p_value >= 0.05 else 'a real difference'} "
        f"(paired test, p = {each.p_value:.2g})."
        if each.score < best.score
        else f"{each.name} scores the same as {best.name}, so any difference is within chance."
        for each in found.variants
        if each.p_value is not None
    ]


def sections(found: Evaluation) -> dict[str, list[ScoredCase]]:
    """Each case under the first heading that fits it."""
    headings = ["that failed", "where the variants differ", "not answered right", "answered right"]
    cases: dict[str, list[ScoredCase]] = {heading: [] for heading in headings}
    for case in found.cases:
        failed = any(sample.error for some in case.samples.values() for sample in some)
        fits = [failed, len(set(case.scores)) > 1, case.scores[0] < 1, True]
        cases[headings[fits.index(True)]].append(case)
    return {f"{counted(len(some), 'case')} {name}": some for name, some in cases.items() if some}


def said(sample: TrialResult, field: str | None) -> str:
    if error := sample.error:
        return f"failed at {error.step}: {error.message}"
    return as_text(part(sample.output, field))


def _evaluation(found: Evaluation) -> None:
    emit_table(HEADER, figures(found))
    lines = ["", *verdicts(found)] if len(found.variants) > 1 else []
    for heading, cases in sections(found).items():
        if min(cases[0].scores) == 1:
            break
        lines += ["", f"{heading}:"]
        for case in cases[:_SHOWN]:
            lines.append(f"  {_cut(case.name, case.input)}")
            if case.expected is not None:
                lines.append(f"    {_cut('expected', as_text(case.expected))}")
            for (name, samples), score in zip(case.samples.items(), case.scores, strict=True):
                worst = min(samples, key=lambda each: (not each.error, each.score))
                lines.append(f"    {_cut(f'{name} ({score:.0%})', said(worst, found.field))}")
        if len(cases) > _SHOWN:
            lines.append(f"  and {len(cases) - _SHOWN:,} more, which --html and --json have")
    if lines:
        emit("\n".join(lines))


def _tuning(found: Tuning, cascade: Any) -> None:
    last, lines = found.stages[-1], []
    for name, new, stage, place in zip(
        found.stages, found.thresholds, cascade.plan.candidates, cascade.places, strict=False
    ):
        if stage.score is not None:
            line = f"threshold: {new}" if ".md:" in place else f"threshold={new}"
            change = "no score is safe, so leave out `threshold`" if new is None else line
            lines.append(f"{place}: {name}: {change}" + " (as it is)" * (new == stage.threshold))
    saving = "unknown, for want of prices" if found.saving is None else f"{found.saving:.1%}"
    lines += [
        f"Expected saving: {saving}, against {last} alone."
        + " That stage alone is no dearer." * (found.saving is not None and found.saving <= 0),
        f"Guarantee: with {100 * found.confidence:g}% confidence, at least "
        f"{100 * found.agreement:g}% of inputs like these get the answer of {last}. "
        f"Here, {found.agreed:,} of {found.cases:,} did.",
        f"Paid now: {dollars(found.paid_usd)}.",
    ]
    emit("\n".join(lines))


def _cut(label: str, text: str) -> str:
    line = one_line(f"{label}: {text}")
    return line if len(line) <= _WIDTH else f"{line[: _WIDTH - 1]}…"
