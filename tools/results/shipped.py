"""Tables that score one set of heads on the test frames."""

import numpy as np
import torch
from scipy import ndimage

import depthcal
from depthcal.data import find_splits, get_protocol, load_depth, load_image
from depthcal.demo.scenes import render_scene
from depthcal.evaluate import score_split
from depthcal.frozen.backbones import load_backbone
from depthcal.frozen.text import load_text_encoder
from tools.starter.sky import label_sky

from .study import NYU_CROPS, PLACEHOLDER_CAPTION, Study, print_table, summarize_scores

INDOOR_CAPTION = "A small bedroom with a bed, a desk and a chair."
RENDERED_SEEDS = range(10**6, 10**6 + 12)
EDGE_RATIO = 1.15


def print_camera_table(study: Study) -> None:
    """AbsRel, coverage and width on other cameras and on crops, with and without the focal length."""
    rows = []
    for dataset in "cameras", "nyu", *NYU_CROPS, "streets", "sunrgbd", "ddad":
        split = study.open_test_set(dataset)
        score_model, groups = study.create_scorer(split), split.groups if dataset == "cameras" else [""] * len(split)
        scores = (summarize_scores(score_model(study.heads.model, has_focal), groups) for has_focal in (True, False))
        rows.append([f"{dataset} ({len(split)})", *(cell for score in scores for cell in score.format_cells())])
    print_table(["test set (frames)", "AbsRel", "coverage", "width", "AbsRel, no focal", "coverage", "width"], rows)


def print_baseline_table(study: Study) -> None:
    """The rows of `depthcal evaluate`."""
    rows = []
    for dataset in "nyu", "streets", "sunrgbd", "ddad":
        methods = score_split({"heads": study.heads}, study.open_test_set(dataset), get_protocol(dataset)).methods
        rows.append([dataset, *(f"{methods[name]['abs_rel']:.3f}" for name in ("heads", "global", "oracle"))])
    print_table(["test set", "heads", "global", "oracle"], rows)


def print_caption_table(study: Study) -> None:
    """AbsRel on the street frames with their own, a missing, a generic and a wrong caption."""
    score_model, encoder = (
        study.create_scorer(study.open_test_set("streets")),
        load_text_encoder(study.heads.text.source),
    )
    generic, wrong = torch.from_numpy(encoder.encode([PLACEHOLDER_CAPTION, INDOOR_CAPTION]).embeddings).split(1)
    scores = [score_model(study.heads.model, text=text)[:, 0].mean() for text in ("cached", None, generic, wrong)]
    print_table(
        ["own caption", "none", f'"{PLACEHOLDER_CAPTION}"', "an indoor caption"], [[f"{x:.3f}" for x in scores]]
    )


def print_mask_table(study: Study) -> None:
    """The fraction of sky pixels, labelled by the colour rule, and of room pixels that are in `out_of_range`."""
    predictor, rows = depthcal.load(study.heads), []
    caption = PLACEHOLDER_CAPTION if study.heads.needs_caption else None
    for dataset, stride in ("cameras", 1), ("ddad", 1), ("streets", 1), ("nyu", 2):
        options = {"depth_scale": 256} if dataset == "streets" else {}
        (split,) = find_splits(dataset, root=study.data_directory / dataset, split="test", **options)
        counts = []
        for frame in list(split.frames)[::stride]:
            if dataset == "cameras" and frame.group not in study.outdoor_sources:
                continue
            pixels = load_image(split, frame)
            is_counted = np.ones(pixels.shape[:2], bool)
            if dataset != "nyu":
                is_counted = label_sky(pixels, load_depth(split, frame).values)
            counts.append([predictor(pixels, caption).out_of_range[is_counted].sum(), is_counted.sum()])
        masked_count, total_count = np.sum(counts, 0)
        rows.append(
            [f"{dataset} ({len(counts)})", "all" if dataset == "nyu" else "sky", f"{masked_count / total_count:.2%}"]
        )
    print_table(["test set (frames)", "pixels", "in out_of_range"], rows)


def print_edge_table(study: Study) -> None:
    """The fraction of the true step in log depth that each decoder reproduces across 4 pixels at an occlusion."""
    scenes, rows = [render_scene("rooms", seed, (266, 350)) for seed in RENDERED_SEEDS], []
    for source in "starter-1", "starter":
        backbone, fractions = load_backbone(source), []
        for scene in scenes:
            y = backbone.run([scene.pixels]).y[0].numpy()
            fitted = np.polyval(np.polyfit(y.ravel(), 1 / scene.depth.ravel(), 1), y).clip(0.05)
            is_edge = ndimage.morphological_gradient(np.log(scene.depth), 2) > np.log(EDGE_RATIO)
            predicted, true = (ndimage.morphological_gradient(np.log(x), 5)[is_edge] for x in (fitted, scene.depth))
            fractions.append(np.minimum(predicted / true, 1))
        rows.append([source, f"{np.concatenate(fractions).mean():.2f}"])
    print_table(["backbone", "edge contrast"], rows)


def print_source_table(study: Study) -> None:
    """AbsRel on each unseen camera, with and without the focal length."""
    split = study.open_test_set("cameras")
    score_model, groups = study.create_scorer(split), np.array(split.groups)
    scores = np.column_stack([score_model(study.heads.model, has_focal)[:, 0] for has_focal in (True, False)])
    rows = [
        [f"{source} ({count})", *(f"{x:.3f}" for x in scores[groups == source].mean(0))]
        for source, count in zip(*np.unique(groups, return_counts=True), strict=True)
    ]
    print_table(["source (frames)", "AbsRel", "AbsRel, no focal"], rows)
