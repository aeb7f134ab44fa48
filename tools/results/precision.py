"""The effect of the backbone's precision on the shipped model."""

from collections.abc import Sequence
from itertools import islice

import numpy as np
import torch
from torch import Tensor

import depthcal
from benchmarks.openvino_peer import compile_model, convert_network, quantize_model
from depthcal.frozen.backbones.edges import sharpen_edges

from .samples import Sample, iterate_samples, predict_sample, score_depth
from .study import Study, print_table

CALIBRATION_FRAME_COUNT, CALIBRATION_STRIDE = 32, 24


def load_int8_predictor(study: Study, samples: Sequence[Sample]) -> depthcal.Predictor:
    """Return a predictor whose backbone runs in OpenVINO, calibrated on `samples`, for images of their size."""
    predictor, inputs = depthcal.load(study.heads, precision="float32", device="cpu"), []
    with predictor.backbone._model.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0])):
        for sample in samples:
            predictor.backbone.run([sample.pixels])
    inputs, model = [x.float().contiguous() for x in inputs], predictor.backbone.build_exportable().model
    sharpens_edges, model.network.sharpens_edges = model.network.sharpens_edges, False  # the filter stays in float32
    feature_names = list(model(inputs[0])[1])
    compiled = compile_model(quantize_model(convert_network(model, inputs[0]), inputs))

    def run_int8(pixels: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        y, *features = map(torch.tensor, compiled(pixels.float().contiguous().numpy()).values())
        y = sharpen_edges(y, (pixels - model.mean) / model.std) if sharpens_edges else y
        return y, dict(zip(feature_names, features, strict=True))

    predictor.backbone._model = run_int8
    return predictor


def print_precision_table(study: Study) -> None:
    """AbsRel on NYUv2's validation frames, and the mean change of depth from float32. It needs the `bench` extra."""
    samples = list(iterate_samples(study, "nyu", "val"))
    training = islice(iterate_samples(study, "nyu", "train"), 0, None, CALIBRATION_STRIDE)
    predictors = {name: depthcal.load(study.heads, precision=name, device="cpu") for name in ("float32", "auto")}
    predictors["OpenVINO int8"] = load_int8_predictor(study, list(islice(training, CALIBRATION_FRAME_COUNT)))
    rows, reference = [], None
    for name, predictor in predictors.items():
        predictions = [predict_sample(predictor, sample) for sample in samples]
        abs_rel = np.mean([score_depth(*pair)["AbsRel"] for pair in zip(predictions, samples, strict=True)])
        depth = np.stack([prediction.depth for prediction in predictions])
        reference = depth if reference is None else reference
        label = predictor.backbone.precision if name == "auto" else name
        rows.append([label, f"{abs_rel:.4f}", f"{np.abs(depth / reference - 1).mean():.2%}"])
    print_table(["precision", "AbsRel", "change of depth"], rows)
