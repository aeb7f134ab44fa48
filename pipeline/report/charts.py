"""Plots of training curves and of envelopes. They contain no user-supplied text."""

import io
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..calibration.transforms import TRANSFORMS
from ..evaluate import EvaluationResult, predict_calibrations
from ..heads import Heads
from ..store import CachedSplit

_LINE_STYLES = {
    "image": ("Image", "#009e73"),
    "rsa": ("RSA", "#e69f00"),
    "paper": ("Ours", "#0072b2"),
    "default": ("Default recipe", "#cc79a7"),
}
_MAX_POINT_COUNT = 250


class Envelopes(NamedTuple):
    """Scale and shift values in the unconstrained space, each (images, 2)."""

    theta: np.ndarray
    mu: np.ndarray
    radius: np.ndarray
    oracle: np.ndarray

    @property
    def oracle_coverage(self) -> np.ndarray:
        """The fraction of images whose oracle lies in the envelope, (2,)."""
        return (np.abs(self.oracle - self.mu) <= self.radius).mean(0)


def compute_envelopes(heads: Heads, split: CachedSplit, result: EvaluationResult) -> Envelopes:
    """Return the envelopes of the frames that `result` scored. The oracle is clamped as in training."""
    calibrations = [predict_calibrations([heads], part)[0] for part in split.iterate_parts()]
    theta, mu, radius, units = (
        torch.cat([getattr(calibration, name) for calibration in calibrations])[result.frames]
        for name in ("theta", "mu", "radius", "units")
    )
    oracle = torch.from_numpy(np.stack([result.get_column("oracle", name) for name in ("alpha", "beta")], 1))
    unconstrained = TRANSFORMS[heads.model.recipe.mapping].unconstrain(oracle / units)
    return Envelopes(theta.numpy(), mu.numpy(), radius.numpy(), unconstrained.numpy())


def draw_envelopes(envelopes: Envelopes) -> bytes:
    figure, subplots = _create_figure()
    step = -(-len(envelopes.theta) // _MAX_POINT_COUNT)
    for k, (axes, name) in enumerate(zip(subplots, ("Scale", "Shift"), strict=True)):
        theta, mu, radius, oracle = (x[::step, k] for x in envelopes)
        axes.vlines(oracle, mu - radius, mu + radius, color="#a9cfe8", linewidth=1, label="Envelope")
        axes.plot(oracle, theta, ".", color=_LINE_STYLES["paper"][1], markersize=4, label="Selected")
        axes.plot(limits := [oracle.min(), oracle.max()], limits, "--", color="black", linewidth=0.8, label="Oracle")
        axes.set(title=f"{name}, unconstrained", xlabel="Oracle")
    return _encode_png(figure, subplots[0])


def draw_curves(heads: Mapping[str, Sequence[Heads]]) -> bytes:
    """Return a PNG of each method's mean over seeds, with a band from the minimum to the maximum."""
    figure, subplots = _create_figure()
    titles = {"depth_loss": "Training depth loss (m)", "validation_abs_rel": "Validation AbsRel"}
    for axes, (field, title) in zip(subplots, titles.items(), strict=True):
        for method, (name, colour) in _LINE_STYLES.items():
            first = heads[method][0]
            if field == "depth_loss" and first.model.recipe.pixel_loss != "l1":
                continue
            epochs = np.array([point["epoch"] for point in first.history], float)
            values = np.array([[point[field] for point in seed_heads.history] for seed_heads in heads[method]], float)
            percent_complete, marker = 100 * epochs / epochs[-1], "." if len(epochs) < 10 else ""
            axes.fill_between(percent_complete, values.min(0), values.max(0), color=colour, alpha=0.2, linewidth=0)
            axes.plot(percent_complete, values.mean(0), marker=marker, color=colour, linewidth=1.4, label=name)
        axes.set(title=title, xlabel="% of the epochs")
    return _encode_png(figure, subplots[1])


def _create_figure() -> tuple[Figure, Sequence[Axes]]:
    figure = Figure(figsize=(7.2, 3.3), dpi=150)
    subplots = figure.subplots(
        1, 2, gridspec_kw={"left": 0.09, "right": 0.98, "top": 0.9, "bottom": 0.25, "wspace": 0.26}
    )
    for axes in subplots:
        axes.spines[["top", "right"]].set_visible(False)
        axes.locator_params(nbins=5)
    return figure, subplots


def _encode_png(figure: Figure, legend_axes: Axes) -> bytes:
    """Add the legend of `legend_axes` below the plots, and return the figure as a PNG."""
    figure.legend(*legend_axes.get_legend_handles_labels(), loc="lower center", ncols=4, frameon=False)
    figure.savefig(file := io.BytesIO(), format="png")
    return file.getvalue()
