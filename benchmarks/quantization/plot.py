"""The plot in docs/reference/quantization.md."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple


class Point(NamedTuple):
    size: str
    is_ours: bool
    is_calibrated: bool
    bits: float
    kl: float


_CURVES = {
    (False, False): "llama-quantize",
    (False, True): "llama-quantize --imatrix",
    (True, False): "jaxinfer convert --bits",
    (True, True): "jaxinfer convert --bits --calibrate",
}


def draw(points: Sequence[Point], path: Path) -> None:
    from matplotlib import rc_context, ticker
    from matplotlib.figure import Figure

    sizes = list(dict.fromkeys(point.size for point in points))
    figure = Figure(figsize=(3.2 * max(len(sizes), 3), 3.8), layout="constrained")
    panels = figure.subplots(1, len(sizes), sharex=True, sharey=True, squeeze=False)[0]
    for size, panel in zip(sizes, panels, strict=True):
        for (is_ours, is_calibrated), label in _CURVES.items():
            own = sorted(p for p in points if p[:3] == (size, is_ours, is_calibrated))
            line, color = "o-" if is_calibrated else "s--", "#0072b2" if is_ours else "#d55e00"
            panel.plot([p.bits for p in own], [p.kl for p in own], line, color=color, label=label)
        panel.set(title=f"SmolLM2-{size}", xlabel="Bits per weight", yscale="log")
        panel.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        panel.yaxis.set_major_formatter("{x:g}")
        panel.yaxis.set_minor_formatter(ticker.NullFormatter())
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("Mean KL divergence from the source")
    legend = panels[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=len(_CURVES), frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "jaxinfer"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
