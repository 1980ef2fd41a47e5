"""The report of one run or of several: one HTML page, with no script and nothing to fetch."""

from collections.abc import Sequence
from html import escape

from composer_ft.attempts import charts, score_tables, setups, text
from composer_ft.attempts.family import Member, arrange
from composer_ft.attempts.history import History
from composer_ft.attempts.record import without_no_ops
from composer_ft.utils.logging import first_few

BEGINNING = (
    '<!doctype html>\n<html lang="en"><head>'
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)
"""How the reports of all releases begin, which tells them from other files."""
_COLOURS = 6
_DASHES = ("none", "7 4", "1 4", "9 4 1 4")
"""With the colours, which are made for colour-blind readers, these tell more runs apart."""
_MARKS = "▲ off the scale, ✕ not finite"
_BEST = "The best is marked where it is known whether lower (↓) or higher (↑) is better."
_RUN_COLUMNS = ("run", "started from", "state", "step", "own steps", "restarts", "lost", "goodput")
_STYLE = """
:root { color-scheme: light dark; --ink: #1c2330; --faint: #5d6778; --rule: #d9dee6; --band: #f1f4f8;
        --kept: #1f6fd0; --lost: #e0711a; --starting: #9aa5b5; --paper: #fff; --best: #fdf0c2;
        --c0: #49525f; --c1: #0072b2; --c2: #d55e00; --c3: #009e73; --c4: #bb6295; --c5: #b98100; --c6: #3fa3dc }
@media (prefers-color-scheme: dark) {
  :root { --ink: #e6eaf0; --faint: #9aa5b5; --rule: #39414f; --band: #222834; --kept: #62a8ff; --paper: #161a22;
          --best: #4a3f14; --c0: #c3cad6; --c1: #56b4e9; --c2: #f0772b; --c3: #1fbf91; --c4: #e08fbc; --c5: #f0e442;
          --c6: #7d8bff } }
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
polyline { fill: none; stroke-linejoin: round; stroke-linecap: round } .alone { --run: var(--kept) }
.kept-line { stroke: var(--run); stroke-width: 1.6; stroke-dasharray: var(--dashes, none) }
.lost-line { stroke: var(--lost); stroke-width: 6; opacity: .55 }
.run .lost-line { stroke: var(--run); stroke-width: 4; opacity: .2 }
.bar, .score, .off-scale { fill: var(--run) } .not-finite { stroke: var(--run); stroke-width: 1.5 }
.fork { stroke: var(--faint) } text.on-bar { fill: var(--paper); font-size: 11px; font-weight: 600 }
.fit { fill: transparent; stroke: var(--paper) } .restarted { fill: var(--paper); stroke: var(--ink) }
text.letter { fill: var(--run); font-weight: 700; paint-order: stroke; stroke: var(--paper); stroke-width: 3 }
th, td { vertical-align: top; white-space: pre-line; overflow-wrap: break-word; max-width: 30em }
table { font-size: .93em }
mark { background: var(--best); color: inherit; font-weight: 700; padding: .1em .3em; margin-left: -.3em }
details { margin-top: .8em } summary { cursor: pointer; font-weight: 600; overflow-wrap: anywhere }
"""


def page(histories: Sequence[History]) -> str:
    """Return the report of one run, which is what ``status`` says with charts, or the comparison of several."""
    if len(histories) == 1:
        title = histories[0].summary.folder
        body = _one_run(histories[0])
        style = _STYLE
    else:
        members = arrange(histories)
        title = first_few(member.name for member in members)
        body = _comparison(members)
        style = _STYLE + "".join(_style_of(member.index) for member in members)
    head = f"{BEGINNING}<title>{escape(title)}</title><style>{style}</style></head><body>"
    return "\n".join([head, f"<h1>{escape(title)}</h1>", *body, "</body></html>\n"])


def _one_run(history: History) -> list[str]:
    summary = history.summary
    body = [
        *(f"<p>{escape(line)}</p>" for line in text.headlines(summary)),
        *map(_warning, summary.warnings),
        f"<h2>By step</h2>{_scrolling(charts.by_step(history))}",
        _legend(
            _MARKS, kept="kept", lost="lost and redone", save="a save", checkpoint="one of the newest kept checkpoints"
        ),
        _table(score_tables.scores_by_step(history), _BEST),
    ]
    if summary.attempts:
        body.append(f"<h2>By the clock</h2>{_scrolling(charts.by_time(summary))}")
        body.append(_legend("", starting="starting", kept="training", lost="lost"))
    return body + list(map(_table, text.tables(summary)))


def _comparison(members: Sequence[Member]) -> list[str]:
    first = min(member.span[0] for member in members)
    last = max(member.span[1] for member in members)
    legend = _legend(f"◇ a restart, {_MARKS}. Point at a run to see it alone.", lost="lost (a pale curve)")
    body = [
        _table(text.Table("Runs", _RUN_COLUMNS, list(map(_run_row, members)))),
        *(_warning(f"{member.title}: {line}") for member in members for line in member.history.summary.warnings),
        _table(score_tables.last_scores(members).upright(), _BEST),
        _table(setups.differences(members).upright()) or "<h2>The recorded set-ups do not differ</h2>",
        f"<h2>By step</h2>{_scrolling(charts.together(members, first, last))}{legend}",
    ]
    for low, high in charts.close_ups(members, first, last):
        body.append(f"<h2>Steps {low:,} to {high:,}</h2>{_scrolling(charts.together(members, low, high))}")
    body.append("<h2>Each run</h2>")
    for member in members:
        lines = [f"<p>{escape(member.history.summary.folder)}</p>", *_one_run(member.history)]
        body += [f"<details><summary>{escape(member.title)}</summary>", *lines, "</details>"]
    return body


def _run_row(member: Member) -> text.Row:
    summary = member.history.summary
    restarts = max(len(without_no_ops(summary.attempts)) - 1, 0)
    goodput = "" if summary.goodput is None else f"{summary.goodput:.1%}"
    counts = summary.step, summary.step - summary.first_step, restarts, summary.steps_redone
    return member.title, member.origin, summary.state, *(f"{count:,}" for count in counts), goodput


def _style_of(index: int) -> str:
    """Give a run its colour and dashes, and have the others fade while the pointer is on it."""
    lap, colour = divmod(index - 1, _COLOURS) if index else (0, -1)  # Grey is the first run's alone.
    return (
        f".run{index} {{ --run: var(--c{colour + 1}); --dashes: {_DASHES[lap % len(_DASHES)]} }} "
        f"svg:has(.run{index}:hover) .run:not(.run{index}) {{ opacity: .15 }}\n"
    )


def _warning(line: str) -> str:
    return f'<p class="warning">{escape(line)}</p>'


def _scrolling(content: str) -> str:
    return f'<div class="scroll">{content}</div>'


def _legend(remark: str, **names: str) -> str:
    keys = "".join(f'<i class="{kind}"></i>{name}' for kind, name in names.items())
    return f'<p class="key">{keys}<i></i>{remark}</p>'


def _table(table: text.Table, remark: str = "") -> str:
    """Write a table under its title, or nothing if it has no rows."""
    if not table.rows:
        return ""
    rows = ["".join(f"<th>{escape(cell)}</th>" for cell in table.header)]
    for index, row in enumerate(table.rows):
        cells = (
            f"<mark>{escape(cell)}</mark>" if (index, column) in table.best else escape(cell)
            for column, cell in enumerate(row)
        )
        rows.append("".join(f"<td>{cell}</td>" for cell in cells))
    content = _scrolling("<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>")
    return f"<h2>{escape(table.title)}</h2>{content}" + (f'<p class="key">{remark}</p>' if remark else "")
