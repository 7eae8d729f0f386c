"""Draw the README's chart from the table of models in the manual.

python benchmarks/chart.py
"""

import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
PAGE, CHART = DOCS / "how-it-works/performance.md", DOCS / "images/latency.svg"
LEFT, UNIT, TOP, ROW, BAR = 190, 440, 52, 22, 14


def ratios(page):
    """Each model's name, with its ratio."""
    table = re.search(r"(?m)^\| Model \|.*\n.*\n((?:\|.*\n)+)", page)[1]
    return {
        row.split("|")[1].strip(): float(re.search(r"\*\*([\d.]+)\*\*", row)[1])
        for row in table.splitlines()
    }


def text(x, y, words, anchor="start", size=13, colour="black"):
    place = f'x="{x:.0f}" y="{y}" text-anchor="{anchor}"'
    return f'<text {place} font-size="{size}" fill="{colour}">{escape(words)}</text>'


def bar(x, y, width):
    return f'<rect x="{x}" y="{y}" width="{width:.0f}" height="{BAR}" fill="#1f5fa8"/>'


def draw(rows):
    bottom, width = TOP + ROW * len(rows), LEFT + UNIT + 70
    parts = ['<rect width="100%" height="100%" fill="white"/>']
    parts.append(text(LEFT, 20, "Latency after a one-minute tune. Shorter is better.", size=14))
    for row, (model, ratio) in enumerate(rows.items()):
        top = TOP + ROW * row
        parts += [text(LEFT - 8, top + 12, model, "end"), bar(LEFT, top, UNIT * ratio)]
        parts.append(text(LEFT + 6, top + 11, f"{ratio:.2f}", size=11, colour="white"))
    parts.append(f'<path d="M{LEFT + UNIT} {TOP - 8}V{bottom}" stroke="#444"/>')
    parts.append(text(LEFT + UNIT, 39, "The fastest peer", "middle"))
    size = f'viewBox="0 0 {width} {bottom + 8}" width="{width}" font-family="sans-serif"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])


if __name__ == "__main__":
    CHART.write_text(draw(ratios(PAGE.read_text())))
