"""`report`: an experiment as one HTML page that needs nothing else."""

import html
from collections.abc import Iterable, Sequence
from typing import Any

import click

from marin_assets import storage, visuals
from marin_assets.artifacts.graph.diff import flatten
from marin_assets.artifacts.planning.decision import Decision
from marin_assets.artifacts.planning.planner import Planner
from marin_assets.artifacts.store.attempt import utc_now
from marin_assets.artifacts.store.record import Record
from marin_assets.orchestration.display import format_size, printable
from marin_assets.orchestration.experiments import load_experiments
from marin_assets.orchestration.settings import open_store
from marin_assets.redaction import redact

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #212529; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h2 { border-top: 1px solid #dee2e6; padding-top: 1.2rem; margin: 2rem 0 .2rem; overflow-wrap: anywhere }
h3 { font-size: 1rem; margin: 1.2rem 0 .3rem } summary { cursor: pointer; font-weight: 600; margin: .5rem 0 }
table { border-collapse: collapse } th { text-align: left }
td, th { border-bottom: 1px solid #e9ecef; padding: .2rem 1.2rem .2rem 0; vertical-align: top }
td { white-space: pre-wrap; overflow-wrap: anywhere } svg { max-width: 100%; height: auto }
.note { color: #6c757d } .warning { color: #c92a2a; white-space: pre-wrap }
"""
_ROW, _GAP, _CHARACTER = 40, 44, 7.2


def _escape(text: str) -> str:
    return html.escape(printable(text))


def _table(rows: Iterable[Sequence[Any]], columns: Sequence[str] = ()) -> str:
    def line(cells: Sequence[Any], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{_escape(visuals.format_value(cell))}</{tag}>" for cell in cells) + "</tr>"

    return f"<table>{line(columns, 'th') if columns else ''}{''.join(line(row, 'td') for row in rows)}</table>"


def _lineage_svg(plan: Sequence[Decision]) -> str:
    """Each artifact stands one column to the right of its furthest input."""
    columns: list[list[Decision]] = []
    depth: dict[str, int] = {}
    for decision in plan:
        level = depth[decision.handle.name] = max((depth[p.name] + 1 for p in decision.handle.inputs), default=0)
        columns += [[]] if level == len(columns) else []
        columns[level].append(decision)
    boxes, left, height = {}, 1.0, max(map(len, columns)) * _ROW
    for column in columns:
        width = max(len(decision.handle.name) for decision in column) * _CHARACTER + 16
        for row, decision in enumerate(column):
            boxes[decision.handle.name] = left, (height - len(column) * _ROW) / 2 + row * _ROW + 20, width
        left += width + _GAP
    edges, nodes = [], []
    for decision in plan:
        x, y, width = boxes[name := decision.handle.name]
        for start, middle, span in (boxes[parent.name] for parent in decision.handle.inputs):
            edges.append(f'<path d="M{start + span} {middle}C{x - 20} {middle} {x - 24} {y} {x} {y}"/>')
        fill = "#e6fcf5" if decision.record else "#fff4e6"
        box = f'<rect x="{x}" y="{y - 14}" width="{width}" height="28" rx="6" fill="{fill}" stroke="#adb5bd"/>'
        nodes.append(f'<a href="#{_escape(name)}">{box}<text x="{x + 8}" y="{y + 4}">{_escape(name)}</text></a>')
    lines = f'<g fill="none" stroke="#adb5bd">{"".join(edges)}</g>'
    size = f'width="{left - _GAP + 1}" viewBox="0 0 {left - _GAP + 1} {height}"'
    return f'<svg {size} font-family="monospace" font-size="12">{lines}{"".join(nodes)}</svg>'


def _results(record: Record) -> str:
    parts = [_table((name, value) for name, value in record.summary.items() if not visuals.visual_type(value))]
    for name, value in record.summary.items():
        if kind := visuals.visual_type(value):
            drawn = visuals.chart_svg(redact(value)) if kind == "chart" else _table(value["rows"], value["columns"])
            parts.append(f"<h3>{_escape(printable(name).replace('_', ' ').capitalize())}</h3>{drawn}")
    checks = ((name, "passed" if r["passed"] else "FAILED", r["message"]) for name, r in record.checks.items())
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
        + f"<h3>Checks</h3>{_table(checks)}<details><summary>Provenance</summary>{_table(fields.items())}</details>"
    )


def _section(decision: Decision) -> str:
    handle = decision.handle
    parts = [f'<h2 id="{_escape(handle.name)}">{_escape(str(handle))}</h2>']
    parts.append(f'<p class="note">{_escape(handle.recipe.describe())}</p>')
    # Results are shown only for what is current: those of an outdated artifact would not belong to this config.
    problems = decision.warnings if decision.record else [f"No current result: {decision.reason}"]
    parts += [f'<p class="warning">{_escape(text)}</p>' for text in problems]
    parts += [_results(decision.record)] if decision.record else []
    config = ((name, text) for name, text in flatten(redact(handle.config)).items() if name)
    parts.append(f"<details><summary>Config</summary>{_table(config)}</details>")
    if others := [attempt for attempt in decision.folder.attempts() if attempt.status != "succeeded"]:
        rows = ((a.started[:19], a.shown_status, a.error) for a in others)
        parts.append(f"<h3>Attempts that did not succeed</h3>{_table(rows)}")
    return "".join(parts)


def render(title: str, plan: Sequence[Decision]) -> str:
    current = sum(decision.record is not None for decision in plan)
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<title>{_escape(title)}</title><style>{_STYLE}</style><h1>{_escape(title)}</h1>"
        f'<p class="note">{current} of {len(plan)} artifacts were up to date on {utc_now()[:10]}.</p>'
        f"{_lineage_svg(plan)}{''.join(map(_section, reversed(plan)))}</html>\n"
    )


@click.command()
@click.argument("experiment", nargs=-1, required=True)
@click.option("-o", "--output", default="report.html", show_default=True, type=click.Path(dir_okay=False))
def report(experiment: Sequence[str], output: str) -> None:
    """Write one HTML page with an experiment's lineage, configs, curves, results and failed attempts."""
    plan = Planner(open_store(), dry_run=True).plan(load_experiments(experiment))
    page = render(", ".join(name.rpartition("/")[2] for name in experiment), plan)
    storage.write_bytes(storage.absolute(output), page.encode(errors="replace"))
    click.echo(printable(f"Wrote {output}"))
