"""Inference-only layers, built from a checkpoint's tensors in the layout that their `Runtime` needs."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .runtime import Runtime

if TYPE_CHECKING:
    from .int16.matmul import Int16Layer

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"none": lambda x: x, "relu": F.relu, "gelu": F.gelu}


def _quantize_layer(runtime: Runtime, weight: Tensor, bias: Tensor | None, activation: str) -> "Int16Layer | None":
    """Return the int16 form of a layer if `runtime.int16` is set and the kernels support its shape."""
    if not runtime.int16:
        return None
    from .int16.matmul import Int16Layer

    return Int16Layer(weight, bias, activation) if Int16Layer.supports_weight(weight) else None


class Linear(nn.Module):
    """(..., I) -> activation(x W' + b), (..., O), in the runtime's dtype."""

    def __init__(self, runtime: Runtime, weight: Tensor, bias: Tensor, activation: str = "none") -> None:
        super().__init__()
        self.runtime, self.activation = runtime, activation
        self.quantized = _quantize_layer(runtime, weight, bias, activation)
        if self.quantized:
            return
        weight = weight.to(runtime.dtype).contiguous()
        self.weight = nn.Buffer(torch.ops.mkldnn._reorder_linear_weight(weight, 1024) if runtime.onednn else weight)
        self.bias = nn.Buffer(bias if runtime.onednn else bias.to(runtime.dtype))

    def forward(self, x: Tensor) -> Tensor:
        if self.quantized:
            return self.quantized.apply_linear(x)
        x = x.to(self.runtime.dtype)
        if self.runtime.onednn:
            return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, self.activation, [], "none")
        return ACTIVATIONS[self.activation](F.linear(x, self.weight, self.bias))


class Conv(nn.Module):
    """(B, I, H, W) -> (B, O, H / stride, W / stride), channels last. `padding` defaults to half the kernel."""

    def __init__(
        self,
        runtime: Runtime,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str = "none",
        stride: int = 1,
        padding: int | None = None,
    ) -> None:
        super().__init__()
        self.runtime, self.activation = runtime, activation
        self.stride, self.padding = [stride] * 2, [weight.shape[-1] // 2 if padding is None else padding] * 2
        self.quantized = _quantize_layer(runtime, weight, bias, activation)
        if self.quantized:
            return
        self.weight = nn.Buffer(weight.to(runtime.dtype, memory_format=torch.channels_last))
        self.bias = None if bias is None else nn.Buffer(bias if runtime.onednn else bias.to(runtime.dtype))

    def forward(self, x: Tensor) -> Tensor:
        if self.quantized:
            return self.quantized.apply_convolution(x, self.stride[0], self.padding[0])
        x = x.to(self.runtime.dtype)
        if self.runtime.onednn:
            return torch.ops.mkldnn._convolution_pointwise(
                x, self.weight, self.bias, self.padding, self.stride, [1, 1], 1, self.activation, [], ""
            )
        return ACTIVATIONS[self.activation](F.conv2d(x, self.weight, self.bias, self.stride, self.padding))


class LayerNorm(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor, eps: float) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = nn.Buffer(weight), nn.Buffer(bias), eps

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)


class TransformerBlock(nn.Module):
    """One pre-norm transformer layer on float32 tokens (B, N, D)."""

    def __init__(
        self, head_count: int, norm1: LayerNorm, qkv: Linear, out: Linear, norm2: LayerNorm, up: Linear, down: Linear
    ) -> None:
        super().__init__()
        self.head_count, self.norm1, self.qkv, self.out = head_count, norm1, qkv, out
        self.norm2, self.up, self.down = norm2, up, down

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output tokens and the MLP's hidden activations."""
        x = x + self.out(self.compute_attention(self.qkv(self.norm1(x))))
        hidden = self.up(self.norm2(x))
        return x + self.down(hidden), hidden

    def compute_attention(self, qkv: Tensor) -> Tensor:
        """Concatenated queries, keys and values (B, N, 3 D) -> (B, N, D)."""
        q, k, v = qkv.unflatten(2, (3, self.head_count, -1)).permute(2, 0, 3, 1, 4)
        if self.qkv.runtime.bf16_attention and q.shape[-1] == 64:
            from .attention import attend_bf16

            return attend_bf16(qkv, self.head_count)
        if self.qkv.runtime.int16 and q.shape[-1] == 64:
            from .int16.attention import attend_int16

            return attend_int16(qkv, self.head_count)
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
