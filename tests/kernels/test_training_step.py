"""`run_training_steps` with the compiled objective, against Eq. 1 to 11 under float64 autograd and torch's AdamW."""

from itertools import pairwise

import pytest
import torch
from torch.nn.functional import softplus

from depthcal.kernels import Pixels, backends, compute_adamw_hyperparameters, create_moments, objective, reference
from depthcal.kernels.training_step import CompiledObjective, LayerState, run_training_steps

STEPS, MEMBERS, BATCH, CELLS = 2, 2, 3, 16
MAX_RADIUS, MAX_SLOPE, CENTRE = 0.9, 1.25, (-1.0, -0.5)
LAMBDAS = torch.tensor([[0.1, 0.01, 1.0], [0.7, 0.3, 0.2]])
CASES = {  # language, vision, envelope, selector_proposes, transform
    "paper": (1, 1, 1, 0, objective.SOFTPLUS_SIGMOID),
    "proposing selector": (1, 1, 1, 1, objective.LOG_SCALE_SLOPE),
    "unit radius": (1, 1, 0, 1, objective.SOFTPLUS_SIGMOID),
    "language only": (1, 0, 0, 0, objective.EXPONENTIAL),
    "language only with envelope": (1, 0, 1, 0, objective.LOG_SCALE_SLOPE),
    "vision only": (0, 1, 0, 0, objective.SOFTPLUS_SIGMOID),
}


def create_problem(case, device):
    """Return the arguments of `run_training_steps`, with random weights and data."""
    language, vision, envelope, proposes, transform = case
    torch.manual_seed(0)
    widths = {"prior": (5, 7, 4 if envelope else 2)} if language else {}
    widths |= {"selector": (6, 9, 2)} if vision else {}
    mlps = {}
    for name, sizes in widths.items():
        tensors = [(torch.randn(MEMBERS, *shape) / 3, torch.randn(MEMBERS, shape[1]) / 3) for shape in pairwise(sizes)]
        mlps[name] = [LayerState(w.to(device), b.to(device), create_moments(w).to(device)) for w, b in tensors]
    flags = language, vision, envelope, proposes, MAX_RADIUS, transform, MAX_SLOPE
    settings = torch.tensor([[*flags, *lambdas, *CENTRE] for lambdas in LAMBDAS.tolist()], device=device)
    inputs = {name: torch.randn(STEPS, MEMBERS, BATCH, sizes[0]).to(device) for name, sizes in widths.items()}
    targets = torch.rand(STEPS, MEMBERS, BATCH, 6) + torch.tensor([0.5, 0.5, 0, 0, -1.5, -1.5])
    hyper = torch.tensor([[compute_adamw_hyperparameters(0.01, 0.1, step + 1)] * MEMBERS for step in range(STEPS)])
    pixels = Pixels.from_sketches(*(torch.rand(3, 4, CELLS) * 3 + 0.5).to(device))
    batches = [(pixels, index) for index in torch.randint(4, (STEPS, MEMBERS * BATCH)).to(device)]
    return mlps, CompiledObjective(settings), inputs, targets.to(device), hyper.to(device), batches


def compute_expected_terms(case, outputs, targets, planes):
    """Return the (G, B, 4) terms of Eq. 10."""
    language, vision, envelope, proposes, transform = case
    offset = outputs["prior"][..., :2] if language else 0
    mu = torch.tensor(CENTRE) + offset
    radius = softplus(outputs["prior"][..., 2:]).clamp(max=MAX_RADIUS) if envelope else 1
    if language and vision:
        theta = mu + radius * torch.tanh((outputs["selector"] - offset) / radius if proposes else outputs["selector"])
    else:
        theta = mu + outputs.get("selector", 0)
    first, second = theta.unbind(-1)
    slope = MAX_SLOPE * second.sigmoid()
    options = (
        (softplus(first), second.sigmoid()),
        theta.exp().unbind(-1),
        (first.exp() * slope, first.exp() * (1 - slope)),
    )
    parameters = torch.stack(options[transform], -1)
    alpha, beta = (parameters * targets[..., :2]).split(1, -1)
    y, truth, weight = planes
    depth_loss = (weight * (1 / (alpha * y + beta).clamp(min=1e-6) - truth).abs()).sum(-1) / weight.sum(-1)
    zero = torch.zeros_like(depth_loss)
    envelope_terms = (
        [softplus((targets[..., 4:] - mu).abs() - radius).sum(-1), radius.sum(-1)] if envelope else [zero] * 2
    )
    return torch.stack([depth_loss, *envelope_terms, (parameters - targets[..., 2:4]).abs().sum(-1)], -1)


class TestCompiledBackends:
    @pytest.mark.parametrize("name", CASES)
    def test_steps_match_autograd_and_adamw(self, backend_device, name):
        if backends.select_backend(torch.empty(0, device=backend_device)) is reference:
            pytest.skip("the torch backend differentiates the objective with autograd")
        mlps, _, inputs, targets, _, batches = problem = create_problem(CASES[name], backend_device)
        exact = {
            key: [[tensor.cpu().double().requires_grad_() for tensor in layer[:2]] for layer in layers]
            for key, layers in mlps.items()
        }
        parameters = [tensor for layers in exact.values() for layer in layers for tensor in layer]
        optimizer = torch.optim.AdamW(parameters, 0.01, weight_decay=0.1)
        actual_terms = run_training_steps(*problem, "l1").cpu()

        for step, (pixels, index) in enumerate(batches):
            outputs = {}
            for key, ((weight0, bias0), (weight1, bias1)) in exact.items():
                hidden = (inputs[key][step].cpu().double() @ weight0 + bias0[:, None]).relu()
                outputs[key] = hidden @ weight1 + bias1[:, None]
            planes = [x.view(-1, CELLS)[index.view(MEMBERS, -1)].cpu() for x in (pixels.y, pixels.depth, pixels.weight)]
            terms = compute_expected_terms(CASES[name], outputs, targets[step].cpu().double(), planes)
            torch.testing.assert_close(actual_terms[step], terms.detach().float(), rtol=1e-4, atol=1e-5)
            optimizer.zero_grad()
            (terms[..., 0] + (terms[..., 1:] * LAMBDAS[:, None]).sum(-1)).mean(1).sum().backward()
            optimizer.step()
        for key, layers in mlps.items():
            for layer, (weight, bias) in zip(layers, exact[key], strict=True):
                expected_mean = torch.cat(
                    [optimizer.state[weight]["exp_avg"], optimizer.state[bias]["exp_avg"][:, None]], 1
                )
                torch.testing.assert_close(layer.moments[0].cpu(), expected_mean.float(), rtol=1e-3, atol=1e-6)
                torch.testing.assert_close(layer.weight.cpu(), weight.detach().float(), rtol=0, atol=1e-4)


def test_inputs_of_the_wrong_width_raise():
    mlps, compiled_objective, inputs, *rest = create_problem(CASES["paper"], "cpu")
    inputs["prior"] = inputs["selector"]
    with pytest.raises(ValueError, match=r"inputs\['prior'\]` must have shape \(2, 2, 3, 5\)"):
        run_training_steps(mlps, compiled_objective, inputs, *rest, "l1")
