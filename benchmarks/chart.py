"""Draws the comparisons that the benchmarks last left in `benchmarks/results`.

Usage: .peers/bin/python benchmarks/chart.py docs/benchmarks.svg
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

results = sorted(Path(__file__).with_name("results").glob("*.json"))
rows = [row for path in results for row in json.loads(path.read_text())]
rows.sort(key=lambda row: row["value"])
places, medians = range(len(rows)), [row["value"] for row in rows]

plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "aios", "font.size": 10})
figure, axes = plt.subplots(figsize=(9, 1.2 + 0.42 * len(rows)), layout="constrained")
spreads = [[abs(row["spread"][side] - row["value"]) for row in rows] for side in (0, 1)]
axes.barh(places, medians, xerr=spreads, color="#7fb2d9", capsize=3, label="median, lowest and highest")
axes.scatter([row["least"] for row in rows], places, marker="D", color="#b03a2e", label="target", zorder=3)
for place, row in enumerate(rows):
    right = max(row["spread"][1], row["least"])
    axes.annotate(f"{row['value']:.1f}×", (right, place), (7, 0), textcoords="offset points", va="center")
axes.axvline(1, color="#555555", linewidth=0.8)
axes.set_yticks(places, [row["name"] for row in rows])
axes.set_xlabel("times as fast as the peer")
axes.margins(x=0.1)
axes.spines[["top", "right"]].set_visible(False)
axes.legend(loc="lower right", frameon=False)
figure.savefig(sys.argv[1])
