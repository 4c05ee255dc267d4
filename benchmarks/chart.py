"""The headline tables as bars, in an SVG file."""

from pathlib import Path

from benchmarks.measure import medians

_PANELS = {
    "Reading 1 x 8192": "Mtok/s",
    "Reading 32 x 2048": "Mtok/s",
    "Reading cold data": "Mtok/s",
    "Building": "MB/s",
}
_LABELS, _BARS, _LINE = 210, 440, 24


def write_chart(path: Path) -> None:
    parts, y = [], 4
    for title in filter(medians.get, _PANELS):
        y += _LINE + 6
        parts.append(
            f'<text x="12" y="{y - 6}" font-weight="bold">{title}, {_PANELS[title]}</text>'
        )
        for name, value in medians[title].items():
            width = round(_BARS * value / max(medians[title].values()))
            colour = "#2563c9" if name.startswith("tokenreel") else "#aab2bd"
            parts += [
                f'<text x="{_LABELS - 8}" y="{y + 16}" text-anchor="end">{name}</text>',
                f'<rect x="{_LABELS}" y="{y + 3}" width="{width}" height="17" fill="{colour}"/>',
                f'<text x="{_LABELS + width + 6}" y="{y + 16}">{value:,.0f}</text>',
            ]
            y += _LINE
    size = f'width="{_LABELS + _BARS + 60}" height="{y + 12}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    path.write_text("\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"]))
