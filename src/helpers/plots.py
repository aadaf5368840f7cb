"""One look for the course's figures, and the plots that several lessons draw."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from cycler import cycler
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

# Okabe and Ito's colours, which stay apart for colour-blind readers.
BLUE, RED, GREEN, ORANGE, PURPLE = "#0072B2", "#D55E00", "#009E73", "#E69F00", "#CC79A7"
GREY = "#777777"


def use_style() -> None:
    """Set matplotlib's defaults. The background is opaque, so a dark theme hides no label."""
    plt.rcParams.update(
        {
            "figure.figsize": (6.4, 3.2),
            "figure.dpi": 100,
            "figure.facecolor": "white",
            "figure.constrained_layout.use": True,
            "axes.prop_cycle": cycler(color=[BLUE, RED, GREEN, ORANGE, PURPLE, GREY]),
            "axes.spines.top": False,
            "axes.spines.right": False,
            "axes.titlesize": 11,
            "axes.titlelocation": "left",
            "legend.frameon": False,
        }
    )


def curves(
    lines: Mapping[str, Any],
    *,
    x: Any = None,
    baseline: tuple[str, float] | None = None,
    ax: Axes | None = None,
    **settings: Any,
) -> None:
    """One labelled line for each entry, and a dashed `baseline` given as (label, height).

    `settings` go to `Axes.set`: title, xlabel, ylabel, yscale and so on.
    """
    ax = ax or plt.subplots()[1]
    for label, values in lines.items():
        ax.plot(np.arange(len(values)) if x is None else x, np.asarray(values), label=label)
    if baseline:
        ax.axhline(baseline[1], color=GREY, linestyle="--", linewidth=1, label=baseline[0])
    if x is None or np.issubdtype(np.asarray(x).dtype, np.integer):
        ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    ax.set(**settings)
    if len(lines) > 1 or baseline:
        ax.legend()


def bars(
    values: Mapping[str, float], *, fmt: str = "{:,.3g}", ax: Axes | None = None, **settings: Any
) -> None:
    """One horizontal bar for each entry, from the top down, with its value beside it."""
    ax = ax or plt.subplots(figsize=(6.4, 1.0 + 0.4 * len(values)))[1]
    ax.bar_label(ax.barh(list(values), [float(v) for v in values.values()]), fmt=fmt, padding=3)
    ax.invert_yaxis()
    ax.margins(x=0.15)
    ax.set(**settings)


def images(pictures: Any, captions: Sequence[Any], *, title: str = "", columns: int = 10) -> None:
    """A grid of NHWC pictures with values in [0, 1], each under its caption."""
    rows = max(1, -(-len(pictures) // columns))
    size = (0.85 * columns, 1.15 * rows + 0.3)
    figure, axes = plt.subplots(rows, columns, figsize=size, squeeze=False)
    for ax in axes.flat:
        ax.axis("off")
    for ax, picture, caption in zip(axes.flat[: len(pictures)], pictures, captions, strict=True):
        ax.imshow(np.asarray(picture), cmap="gray_r", vmin=0, vmax=1)
        # A class named "$5 to $10" is text, not a formula.
        ax.set_title(str(caption), fontsize=9, loc="center", parse_math=False)
    figure.suptitle(title, fontsize=11, x=0.01, ha="left")
