"""The bfloat16 attention kernel against the definition. Without AVX-512 bf16, its dot product is emulated."""

import os
import platform
import subprocess
import sys

import pytest
import torch

from depthcal.frozen.backbones.attention import attend_bf16
from tests.backbones.attention import compute_attention

PRINT_ASSEMBLY = """
import numba, numpy as np
from depthcal.frozen.backbones.attention import _compute_attention as kernel
pairs, blocks = np.zeros((1, 1, 1), np.uint32), np.zeros((1, 1, 1, 1), np.uint32)
kernel.compile((numba.typeof((0, 0, 0, 0)), numba.typeof((pairs, blocks, blocks, blocks.view(np.uint16), pairs))))
print(kernel.inspect_asm(kernel.signatures[0]))
"""


def assert_matches_definition(qkv, head_count):
    actual, max_value = attend_bf16(qkv, head_count).double(), qkv.chunk(3, 2)[2].abs().max().item()
    torch.testing.assert_close(actual, compute_attention(qkv, head_count), rtol=2**-8, atol=2**-8 * max_value)


def make_qkv(batch, tokens, heads, std):
    return (std * torch.randn(batch, tokens, 192 * heads, generator=torch.Generator().manual_seed(0))).bfloat16()


@pytest.mark.parametrize("tokens", [1, 2, 63, 64, 65, 201])
@pytest.mark.parametrize("std", [0.1, 2, 30])
def test_values_on_ragged_lengths_from_flat_to_one_hot(tokens, std):
    assert_matches_definition(make_qkv(2, tokens, 3, std), 3)


def test_padding_has_zero_weight_when_all_scores_are_negative():
    qkv = make_qkv(1, 70, 1, 1)
    qkv[..., :64] += 10
    qkv[..., 64:128] -= 10
    assert_matches_definition(qkv, 1)


def test_output_is_independent_of_thread_count(set_thread_count):
    qkv, outputs = make_qkv(2, 150, 2, 2), []
    for thread_count in 1, 3:
        set_thread_count(thread_count)
        outputs.append(attend_bf16(qkv, 2))
    assert torch.equal(*outputs)


@pytest.mark.integration
@pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for AVX-512")
def test_kernel_compiles_to_the_bfloat16_instruction(tmp_path):
    options = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": "+avx512bf16", "NUMBA_CACHE_DIR": str(tmp_path)}
    assert "vdpbf16ps" in subprocess.check_output(
        [sys.executable, "-c", PRINT_ASSEMBLY], env=os.environ | options, text=True
    )
