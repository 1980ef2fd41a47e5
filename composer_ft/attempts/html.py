"""A run's report: one HTML page, with no script and nothing to fetch."""

from collections.abc import Iterable
from html import escape

from composer_ft.attempts import charts, text
from composer_ft.attempts.summary import summarize
from composer_ft.attempts.trace import read_trace
from composer_ft.storage.backend import Backend

_STYLE = """
:root { color-scheme: light dark; --ink: #1c2330; --faint: #5d6778; --rule: #d9dee6; --band: #f1f4f8;
        --kept: #1f6fd0; --lost: #e0711a; --starting: #9aa5b5; --paper: #fff }
@media (prefers-color-scheme: dark) {
  :root { --ink: #e6eaf0; --faint: #9aa5b5; --rule: #39414f; --band: #222834; --kept: #62a8ff; --paper: #161a22 } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper); max-width: 1040px;
       margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.35em; overflow-wrap: anywhere } h2 { font-size: 1.05em; margin: 1.8em 0 .4em } p { margin: .2em 0 }
.warning { border-left: 4px solid var(--lost); padding-left: .7em; margin-top: .6em }
.scroll { overflow-x: auto } svg { width: 100%; min-width: 720px }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .2em 1.4em .2em 0; border-bottom: 1px solid var(--rule) }
th, .key { color: var(--faint); font-weight: 400 } .key { font-size: .87em }
.key i { display: inline-block; width: .8em; height: .8em; margin: 0 .35em 0 1.2em }
text { font-size: 12px; fill: var(--faint) } text.strong { fill: var(--ink); font-weight: 600 }
.stage0 { fill: var(--band) } .stage1 { fill: transparent }
.kept { fill: var(--kept); background: var(--kept) } .lost { fill: var(--lost); background: var(--lost) }
.starting { fill: var(--starting); background: var(--starting) } rect.kept { stroke: var(--paper); stroke-width: 1 }
.ranks { fill: var(--rule); stroke: var(--paper); stroke-width: 1 }
.grid { stroke: var(--rule) } .restart { stroke: var(--starting); stroke-dasharray: 2 4 }
.save { stroke: var(--starting); stroke-width: 1.5 } .checkpoint { stroke: var(--ink); stroke-width: 3 }
i.checkpoint { background: var(--ink); width: 3px } i.save { background: var(--starting); width: 2px }
polyline { fill: none; stroke-linejoin: round; stroke-linecap: round }
.kept-line { stroke: var(--kept); stroke-width: 1.6 } .lost-line { stroke: var(--lost); stroke-width: 6; opacity: .55 }
"""


def page(backend: Backend) -> str:
    """Return the report of a run: what ``status`` says, with charts."""
    summary = summarize(backend)
    traces = backend.map(lambda attempt: read_trace(backend, attempt.name), summary.attempts)
    body = [
        f"<h1>{escape(summary.folder)}</h1>",
        *(f"<p>{escape(line)}</p>" for line in text.headlines(summary)),
        *(f'<p class="warning">{escape(line)}</p>' for line in summary.warnings),
        f'<h2>By step</h2><div class="scroll">{charts.by_step(summary, traces)}</div>',
        _legend(kept="kept", lost="lost and redone", save="a save", checkpoint="one of the newest kept checkpoints"),
    ]
    if summary.attempts:
        body.append(f'<h2>By the clock</h2><div class="scroll">{charts.by_time(summary)}</div>')
        body.append(_legend(starting="starting", kept="training", lost="lost"))
    for table in text.tables(summary):
        rows = "".join([_row("th", table.header), *(_row("td", row) for row in table.rows)])
        body.append(f'<h2>{escape(table.title)}</h2><div class="scroll"><table>{rows}</table></div>')
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        f"<title>{escape(summary.folder)}</title><style>{_STYLE}</style>"
    )
    return "\n".join(["<!doctype html>", f'<html lang="en"><head>{head}</head><body>', *body, "</body></html>\n"])


def _legend(**names: str) -> str:
    return '<p class="key">' + "".join(f'<i class="{kind}"></i>{name}' for kind, name in names.items()) + "</p>"


def _row(tag: str, cells: Iterable[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"
