"""`report`: an experiment as one HTML page that needs nothing else."""

import html
import re
from collections.abc import Iterable, Sequence
from typing import Any

import click

from marin_assets import storage, visuals
from marin_assets.artifacts.graph.diff import flatten
from marin_assets.artifacts.planning.decision import Decision
from marin_assets.artifacts.planning.planner import Planner
from marin_assets.artifacts.store.attempt import utc_now
from marin_assets.artifacts.store.record import Record
from marin_assets.orchestration.display import format_metric, format_rows, format_size, printable
from marin_assets.orchestration.experiments import load_experiments
from marin_assets.orchestration.plans import settled_results
from marin_assets.orchestration.settings import open_store
from marin_assets.redaction import redact
from marin_assets.steps.training.comparison import Comparison

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #212529; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h1, h2, h3, p, dt, dd, .long { overflow-wrap: anywhere }
h2 { border-top: 1px solid #dee2e6; padding-top: 1.2rem; margin: 2rem 0 .2rem }
h3 { font-size: 1rem; margin: 1.2rem 0 .3rem } summary { cursor: pointer; font-weight: 600; margin: .5rem 0 }
td, th, dt, dd { border-bottom: 1px solid #e9ecef; margin: 0; padding: .2rem 1.2rem .2rem 0 }
table { border-collapse: collapse } td, th { text-align: left; vertical-align: top; white-space: nowrap }
dl { display: grid; grid-template-columns: fit-content(45%) minmax(0, 1fr); margin: 0 } dt { color: #495057 }
dd, .long { white-space: pre-wrap } .long { min-width: 14rem }
.scrolls { overflow-x: auto } .narrow { display: none }
.wide svg, .narrow svg { max-width: 100%; height: auto }
.note { color: #6c757d } .warning { color: #c92a2a; white-space: pre-wrap }
@media (max-width: 40rem) {
  h1 { font-size: 1.4rem } h2 { font-size: 1.15rem } .wide { display: none } .narrow, dl { display: block }
  dt { border: 0; padding-bottom: 0; font-size: .85rem } dd { padding: 0 0 .2rem }
}
"""
_CHART_WIDTHS = {"wide": 640, "narrow": 340}
_LONGEST_UNBROKEN = 28
_LINE, _PADDING, _GAP = 16, 12, 44


def _escape(text: str) -> str:
    return html.escape(printable(text))


def _name(text: str) -> str:
    """A name that is too long for its line breaks after a separator."""
    return re.sub(r"(?<=[/_,])(?=\w)|(?<=[a-z]\.)(?=[a-z])|(?=@)", "<wbr>", _escape(text))


def _fields(fields: Iterable[tuple[str, Any]]) -> str:
    pairs = (f"<dt>{_name(name)}</dt><dd>{_escape(visuals.format_value(value))}</dd>" for name, value in fields)
    return f"<dl>{''.join(pairs)}</dl>"


def _table(table: visuals.Visual) -> str:
    """Numbers and short labels never break. A table that is then too wide scrolls by itself."""

    def cell(text: str, tag: str) -> str:
        is_long = len(text) > _LONGEST_UNBROKEN or "\n" in text
        return f'<{tag} class="long">{_name(text)}</{tag}>' if is_long else f"<{tag}>{_escape(text)}</{tag}>"

    rows = [("th", table["columns"]), *(("td", row) for row in format_rows(table))]
    lines = (f"<tr>{''.join(cell(text, tag) for text in row)}</tr>" for tag, row in rows)
    return f'<div class="scrolls"><table>{"".join(lines)}</table></div>'


def _chart(chart: visuals.Visual) -> str:
    """Drawn for each width of screen, since a picture that only shrinks has unreadable labels on a phone."""
    return "".join(f'<div class="{name}">{visuals.chart_svg(chart, fit)}</div>' for name, fit in _CHART_WIDTHS.items())


def _lineage_svg(plan: Sequence[Decision]) -> str:
    """Each artifact stands one column to the right of its furthest input."""
    columns: list[list[Decision]] = []
    depth: dict[str, int] = {}
    for decision in plan:
        level = depth[decision.handle.name] = max((depth[p.name] + 1 for p in decision.handle.inputs), default=0)
        columns += [[]] if level == len(columns) else []
        columns[level].append(decision)
    labels = {name: visuals.label_lines(printable(name), _LONGEST_UNBROKEN) for name in depth}
    heights = {name: len(label) * _LINE + _PADDING for name, label in labels.items()}
    totals = [sum(heights[decision.handle.name] + _PADDING for decision in column) for column in columns]
    boxes, left, height = {}, 1.0, max(totals)
    for column, total in zip(columns, totals, strict=True):
        names, top = [decision.handle.name for decision in column], (height - total + _PADDING) / 2
        width = max(len(line) for name in names for line in labels[name]) * visuals.CHARACTER_WIDTH + 16
        for name in names:
            boxes[name] = left, top + heights[name] / 2, width
            top += heights[name] + _PADDING
        left += width + _GAP
    edges, nodes = [], []
    for decision in plan:
        x, y, width = boxes[name := decision.handle.name]
        for start, middle, span in (boxes[parent.name] for parent in decision.handle.inputs):
            edges.append(f'<path d="M{start + span} {middle}C{x - 20} {middle} {x - 24} {y} {x} {y}"/>')
        fill = "#e6fcf5" if decision.record else "#fff4e6"
        top = y - heights[name] / 2
        box = (
            f'<rect x="{x}" y="{top}" width="{width}" height="{heights[name]}" rx="6" fill="{fill}" stroke="#adb5bd"/>'
        )
        label = "".join(
            f'<text x="{x + 8}" y="{top + 18 + row * _LINE}">{_escape(line)}</text>'
            for row, line in enumerate(labels[name])
        )
        nodes.append(f'<a href="#{_escape(name)}">{box}{label}</a>')
    lines = f'<g fill="none" stroke="#adb5bd">{"".join(edges)}</g>'
    width = left - _GAP + 1
    # It shrinks to fit only while its labels stay readable, and then scrolls.
    size = f'width="{width}" viewBox="0 0 {width} {height}" style="max-width: 100%; min-width: {0.85 * width:.0f}px"'
    return (
        f'<div class="scrolls"><svg {size} font-family="monospace" font-size="12">{lines}{"".join(nodes)}</svg></div>'
    )


def _results(record: Record) -> str:
    metrics = {name: value for name, value in record.summary.items() if not visuals.visual_type(value)}
    parts = [_fields((name, format_metric(name, value)) for name, value in metrics.items())]
    for name, value in record.summary.items():
        if kind := visuals.visual_type(value):
            drawn = _chart(redact(value)) if kind == "chart" else _table(value)
            parts.append(f"<h3>{_escape(printable(name).replace('_', ' ').capitalize())}</h3>{drawn}")
    checks = ((name, f"{'passed' if r['passed'] else 'FAILED'}: {r['message']}") for name, r in record.checks.items())
    provenance, git = record.provenance, record.provenance["git"]
    fields = {
        "built": f"{provenance['finished']} by {provenance['user']}",
        "size": format_size(record.size),
        "digest": record.digest,
        "git": git and git["commit"] + " with uncommitted changes" * git["dirty"],
        **{f"source {label}": state.identity for label, state in record.sources.items()},
        **provenance["libraries"],
    }
    return (
        "".join(parts)
        + f"<h3>Checks</h3>{_fields(checks)}<details><summary>Provenance</summary>{_fields(fields.items())}</details>"
    )


def _section(decision: Decision) -> str:
    handle = decision.handle
    parts = [f'<h2 id="{_escape(handle.name)}">{_name(str(handle))}</h2>']
    parts.append(f'<p class="note">{_escape(handle.recipe.describe())}</p>')
    # Results are shown only for what is current: those of an outdated artifact would not belong to this config.
    problems = decision.warnings if decision.record else [f"No current result: {decision.reason}"]
    parts += [f'<p class="warning">{_escape(text)}</p>' for text in problems]
    if decision.record and isinstance(handle.recipe, Comparison):
        parts += [f'<p class="note">{_escape(text)}</p>' for text in handle.recipe.caveats(decision.record.summary)]
    parts += [_results(decision.record)] if decision.record else []
    config = ((name, text) for name, text in flatten(redact(handle.config)).items() if name)
    parts.append(f"<details><summary>Config</summary>{_fields(config)}</details>")
    if others := [attempt for attempt in decision.folder.attempts() if attempt.status != "succeeded"]:
        rows = ((f"{a.started[:19]}, {a.shown_status}", a.error) for a in others)
        parts.append(f"<h3>Attempts that did not succeed</h3>{_fields(rows)}")
    return "".join(parts)


def render(title: str, plan: Sequence[Decision]) -> str:
    current = sum(decision.record is not None for decision in plan)
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<title>{_escape(title)}</title><style>{_STYLE}</style><h1>{_name(title)}</h1>"
        f'<p class="note">{current} of {len(plan)} artifacts were up to date on {utc_now()[:10]}.</p>'
        f"{_lineage_svg(plan)}{''.join(map(_section, reversed(plan)))}</html>\n"
    )


@click.command()
@click.argument("experiment", nargs=-1, required=True)
@click.option(
    "-o",
    "--output",
    default="report.html",
    show_default=True,
    type=click.Path(dir_okay=False),
    help="The file to write.",
)
def report(experiment: Sequence[str], output: str) -> None:
    """Write one HTML page with an experiment's lineage, configs, curves, results and failed attempts."""
    store, targets = open_store(), load_experiments(experiment)
    plan = Planner(store, dry_run=True).plan(targets)
    settled = settled_results(plan, store, targets)
    plan = [settled.get(decision.handle.name, decision) for decision in plan]
    page = render(", ".join(name.rpartition("/")[2] for name in experiment), plan)
    storage.write_bytes(storage.absolute(output), page.encode(errors="replace"))
    click.echo(printable(f"Wrote {output}"))
