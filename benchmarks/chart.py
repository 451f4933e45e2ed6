"""Draws `docs/kernels.svg` from the kernel benchmark's output: `python -m benchmarks.chart`."""

from __future__ import annotations

import json
from pathlib import Path

from matplotlib import pyplot

_HERE = Path(__file__).parent
_NAMES = {"tpose": "tpose", "torch": "PyTorch", "jax": "JAX", "numpy": "NumPy"}


def main() -> None:
    """One panel a set, with each contender's cases from slowest to fastest."""
    results = json.loads((_HERE / "results/kernels.json").read_text())
    sets = [name for name in ("ttc57", "everyday", "random") if f"kernels: {name}" in results]
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tpose"})
    figure, panels = pyplot.subplots(1, len(sets), figsize=(9, 3), sharey=True, squeeze=False)
    for name, panel in zip(sets, panels[0], strict=True):
        for key, label in _NAMES.items():
            if shares := sorted(row[key] for row in results[f"kernels: {name}"] if key in row):
                panel.plot(shares, label=label)
        panel.axhline(1, color="grey", linewidth=0.6, linestyle=":")
        panel.set(title=name, xlabel="cases, slowest first", xticks=[], ylim=(0, 2))
    panels[0, 0].set_ylabel("speed, as a share of memcpy")
    panels[0, 0].legend(frameon=False, ncols=2)
    figure.tight_layout()
    figure.savefig(_HERE.parent / "docs/kernels.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
