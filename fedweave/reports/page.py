"""`report.html`: one file that needs no network and runs no script."""

from base64 import b64encode
from html import escape

from fedweave import __version__
from fedweave.reports.results import Section
from fedweave.reports.tables import Table, notes, tables_of, verdict

STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2430; max-width: 60rem; margin: 0 auto;
       padding: 1rem; overflow-wrap: anywhere; }
h2 { margin-top: 2.5rem; border-top: 1px solid #d5dae1; padding-top: 1.5rem; }
.verdict { background: #eaf3fa; border-left: 4px solid #0072b2; padding: .7rem 1rem; }
.scrolls { overflow-x: auto; margin: 1.2rem 0; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; font-size: .93rem; }
th, td { padding: .3rem .7rem; text-align: right; white-space: nowrap;
         border-bottom: 1px solid #e3e7ec; }
th { border-bottom: 2px solid #1c2430; }
.text { text-align: left; }
tr > :first-child { position: sticky; left: 0; background: white; }
figure { margin: 2rem 0; }
img { width: 100%; max-width: 50rem; display: block; }
figcaption, .note, footer { color: #4d5866; font-size: .9rem; }
.note { margin: .2rem 0; }
footer { margin-top: 2rem; }
@media (max-width: 30rem) { table { font-size: .8rem; } th, td { padding: .3rem .4rem; } }
"""


def render_page(
    title: str, sections: list[Section], pictures: list[list[tuple[str, bytes]]]
) -> str:
    """`pictures` holds each section's captions and PNG files."""
    body = []
    for section, own_pictures in zip(sections, pictures, strict=True):
        body += [f"<h2>{escape(section.title)}</h2>"] if section.title else []
        body += _introduction(section)
        body += map(html_table, tables_of(section))
        body += (f'<p class="note">{escape(note)}</p>' for note in notes(section))
        body += (html_figure(*picture) for picture in own_pictures)
        body += _settings(section)
    return html_page(title, body)


def html_page(title: str, body: list[str]) -> str:
    return "\n".join(
        [
            '<!doctype html><html lang="en"><head><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f'<link rel="icon" href="data:,"><title>{escape(title)}</title>',
            f"<style>{STYLE}</style></head><body>",
            f"<h1>{escape(title)}</h1>",
            *body,
            f"<footer>Made by fedweave {__version__}.</footer></body></html>\n",
        ]
    )


def _introduction(section: Section) -> list[str]:
    lines = []
    if runs := [run for row in section.rows for run in row.runs.values()]:
        used = runs[0].folder.read_settings()
        unsaid = ("name", "groups", "shift") if used.partition.groups == 1 else ("name",)
        split = ", ".join(f"{key} {value}" for key, value in used.partition if key not in unsaid)
        about = (
            f"{used.model.name} on {used.dataset.name}, {used.clients} clients, "
            f"{used.rounds} rounds, {used.partition.name} partition{split and f' ({split})'}."
        )
        lines.append(f"<p>{escape(about)}</p>")
    if answer := verdict(section):
        lines.append(f'<p class="verdict">{escape(answer)}</p>')
    return lines


def _settings(section: Section) -> list[str]:
    """The settings in common, and then each strategy's own."""
    runs = {row.strategy: next(iter(row.runs.values())) for row in section.rows if row.runs}
    if not runs:
        return []
    used = {name: run.folder.read_settings().deciding() for name, run in runs.items()}
    first, summary = next(iter(used.values())), next(iter(runs.values())).summary
    common = [
        key for key in first if all(values.get(key) == first[key] for values in used.values())
    ]
    seeds = sorted({seed for row in section.rows for seed in row.runs})
    lines = [[key, str(first[key])] for key in common if key != "seed"] + [["seeds", str(seeds)]]
    hidden = {*common, "seed", "strategy.name", "strategy.server", "strategy.client"}
    for name, values in used.items():
        lines.append([name, " ".join(f"{k}={v}" for k, v in values.items() if k not in hidden)])
    lines += (
        [key, str(value)] for key, value in (summary["versions"] | summary["hardware"]).items()
    )
    table = html_table(Table(["Setting", "Value"], lines))
    return [f"<details><summary>Settings, versions and hardware</summary>{table}</details>"]


def html_table(table: Table) -> str:
    def line(tag: str, cells: list[str]) -> str:
        kinds = ["text"] * table.text_columns + ["number"] * len(cells)
        pairs = zip(kinds, map(escape, cells), strict=False)
        return "".join(f'<{tag} class="{kind}">{text}</{tag}>' for kind, text in pairs)

    head = f"<thead><tr>{line('th', table.header)}</tr></thead>"
    rows = "\n".join(f"<tr>{line('td', row)}</tr>" for row in table.rows)
    return f'<div class="scrolls" tabindex="0"><table>{head}<tbody>{rows}</tbody></table></div>'


def html_figure(caption: str, png: bytes) -> str:
    text, source = escape(caption), f"data:image/png;base64,{b64encode(png).decode()}"
    image = f'<img alt="{text}" src="{source}">'
    return f"<figure>{image}<figcaption>{text}</figcaption></figure>"
