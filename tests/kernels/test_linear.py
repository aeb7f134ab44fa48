"""The fused backward pass and update, on every backend, against autograd and torch.optim.AdamW in float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from depthcal.kernels import compute_adamw_hyperparameters, create_moments, linear, linear_step


def create_layer(layers, inputs, outputs, device="cpu"):
    torch.manual_seed(0)
    weight = torch.randn(layers, inputs, outputs, device=device)
    return weight, torch.randn(layers, outputs, device=device), create_moments(weight)


def check_steps(device, layers, batch, inputs, outputs, need_dx=True, shared_x=False, steps=3):
    weight, bias, moments = create_layer(layers, inputs, outputs, device)
    exact = [part.double().requires_grad_() for part in (weight, bias)]
    optimizer = torch.optim.AdamW(exact, weight_decay=0.3)
    for step in range(1, steps + 1):
        # Multiples of 1/4 make the gradient exact. Adam would amplify a rounding error near zero to a full step.
        x = (torch.randint(-8, 9, (1 if shared_x else layers, batch, inputs), device=device) / 4).expand(layers, -1, -1)
        dy = (torch.randint(-8, 9, (layers, outputs, batch), device=device) / 4).mT
        exact_x = x.double().requires_grad_()
        optimizer.zero_grad()
        (exact_x @ exact[0] + exact[1][:, None]).backward(dy.double())
        optimizer.param_groups[0]["lr"] = rate = 0.1 / step
        optimizer.step()

        dx = linear_step(
            weight,
            bias,
            moments,
            x,
            dy,
            torch.tensor(compute_adamw_hyperparameters(rate, 0.3, step), device=device),
            need_dx,
        )
        torch.testing.assert_close(dx, exact_x.grad.float() if need_dx else None, rtol=1e-5, atol=1e-4)
        torch.testing.assert_close([weight, bias], [part.float() for part in exact], rtol=1e-5, atol=1e-6)
    for actual, name in zip(moments, ("exp_avg", "exp_avg_sq"), strict=True):
        expected = torch.cat([optimizer.state[exact[0]][name], optimizer.state[exact[1]][name][:, None]], 1)
        torch.testing.assert_close(actual, expected.float())


class TestEveryBackend:
    @pytest.mark.parametrize("shape", [(1, 8, 11, 256), (2, 8, 256, 4), (3, 5, 70, 2), (1, 64, 9, 37), (1, 1, 1, 1)])
    def test_matches_adamw(self, backend_device, shape):
        check_steps(backend_device, *shape)

    def test_first_layer_shares_its_input_and_needs_no_dx(self, backend_device):
        check_steps(backend_device, 3, 8, 67, 20, need_dx=False, shared_x=True)

    @settings(max_examples=10)
    @given(st.integers(1, 3), st.integers(1, 12), st.integers(1, 70), st.integers(1, 40))
    def test_random_shapes(self, backend_device, layers, batch, inputs, outputs):
        check_steps(backend_device, layers, batch, inputs, outputs, steps=2)

    @settings(max_examples=15)
    @given(st.integers(1, 3), st.integers(1, 20), st.integers(1, 70), st.integers(1, 70), st.booleans())
    def test_forward(self, backend_device, layers, batch, inputs, outputs, relu):
        weight, bias, _ = create_layer(layers, inputs, outputs, backend_device)
        x = torch.randn(layers, batch, inputs, device=backend_device)
        expected = (x.double() @ weight.double() + bias[:, None]).clamp(min=0 if relu else -torch.inf)
        torch.testing.assert_close(linear(weight, bias, x, relu), expected.float(), rtol=1e-5, atol=1e-4)

    def test_forward_at_the_paper_size(self, backend_device):
        weight, bias, _ = create_layer(1, 1100, 32, backend_device)
        x = torch.randn(1, 2, 1100, device=backend_device)
        expected = x.double() @ weight.double() + bias[:, None]
        torch.testing.assert_close(linear(weight, bias, x, False), expected.float(), rtol=1e-5, atol=1e-4)

    def test_hyperparameters_per_layer(self, backend_device):
        weight, bias, moments = create_layer(2, 3, 5, backend_device)
        expected = torch.stack([weight[0] - 0.1, weight[1] * (1 - 0.25 * 2) - 0.25])  # a first step has size `rate`
        hyper = [compute_adamw_hyperparameters(0.1, 0, 1), compute_adamw_hyperparameters(0.25, 2, 1)]
        x, dy = torch.ones(2, 4, 3, device=backend_device), torch.ones(2, 4, 5, device=backend_device)
        linear_step(weight, bias, moments, x, dy, torch.tensor(hyper, device=backend_device))
        torch.testing.assert_close(weight, expected)

    def test_gradient_equal_to_epsilon_halves_the_step(self, backend_device):
        weight, bias, moments = (part.zero_() for part in create_layer(1, 1, 1, backend_device))
        x, hyper = (
            torch.ones(1, 1, 1, device=backend_device),
            torch.tensor(compute_adamw_hyperparameters(1, 0, 1), device=backend_device),
        )
        linear_step(weight, bias, moments, x, 1e-8 * x, hyper)
        assert (weight.item(), bias.item()) == pytest.approx((-0.5, -0.5), rel=1e-5)


@pytest.mark.generic_cpu
@pytest.mark.parametrize("shape", [(2, 8, 720, 256), (1, 64, 4000, 37), (24, 8, 256, 256)])
def test_real_sizes_on_several_threads(set_thread_count, shape):
    set_thread_count(2)
    check_steps("cpu", *shape, steps=2)


def test_results_are_independent_of_thread_count(set_thread_count):
    results = []
    for count in 1, 3:
        set_thread_count(count)
        state = create_layer(2, 300, 100)
        dx = linear_step(
            *state,
            torch.randn(2, 8, 300),
            torch.randn(2, 8, 100),
            torch.tensor(compute_adamw_hyperparameters(0.1, 0.1, 1)),
        )
        results.append((*state, dx))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_moments_of_dead_units_never_become_denormal():
    weight, bias, moments = create_layer(1, 4, 4)
    moments[0], moments[1] = 1e-3, 1.5e-38
    for step in range(1, 1000):
        linear_step(
            weight,
            bias,
            moments,
            *torch.zeros(2, 1, 8, 4),
            torch.tensor(compute_adamw_hyperparameters(1e-3, 0.01, step)),
        )
        assert ((moments == 0) | (moments >= torch.finfo().tiny)).all()


def test_out_of_bounds_arguments_raise():
    weight, bias, moments = create_layer(1, 4, 4)
    x, hyper = torch.ones(1, 8, 4), torch.ones(4)
    with pytest.raises(ValueError, match="`dy` must have shape"):
        linear_step(weight, bias, moments, x, x[:, :7], hyper)
    with pytest.raises(ValueError, match="contiguous"):
        linear_step(weight.mT, bias, moments, x, x, hyper)
    with pytest.raises(ValueError, match="float32"):
        linear_step(weight, bias, moments.half(), x, x, hyper)
