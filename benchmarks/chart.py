"""The chart in docs/performance.md."""

from html import escape

_PANELS = {
    "decode 128": "Decode at 128",
    "decode 1024": "Decode at 1,024",
    "decode 3900": "Decode at 3,900",
    "prefill 1024": "Prefill of 1,024",
}
_LABELS, _PANEL, _ROW, _TOP = 85, 200, 22, 34


def draw_chart(table: dict[str, dict[str, float]]) -> str:
    names = sorted(table, key=lambda name: -table[name]["decode 128"])
    width, height = _LABELS + _PANEL * len(_PANELS), _TOP + _ROW * len(names) + 8
    parts = [f'<rect width="{width}" height="{height}" fill="#fff"/>']
    for column, (figure, title) in enumerate(_PANELS.items()):
        left, most = _LABELS + column * _PANEL, max(row[figure] for row in table.values())
        parts.append(f'<text x="{left}" y="22" font-weight="bold">{title}, tokens/s</text>')
        for index, name in enumerate(names):
            top, value = _TOP + index * _ROW, table[name][figure]
            length, colour = round((_PANEL - 55) * value / most), "#1f6feb" if "mdha" in name else "#aab2bf"
            parts.append(f'<rect x="{left}" y="{top}" width="{length}" height="16" fill="{colour}"/>')
            parts.append(f'<text x="{left + length + 5}" y="{top + 13}">{value:,.0f}</text>')
            if not column:
                parts.append(f'<text x="{left - 8}" y="{top + 13}" text-anchor="end">{escape(name)}</text>')
    style = 'font-family="sans-serif" font-size="12" fill="#1c2430"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" {style}>',
            *parts,
            "</svg>\n",
        ]
    )
