"""The definition of attention, for the tests of its kernels."""


def compute_attention(qkv, head_count):
    """(B, N, 3 * head_count * 64) -> float64 (B, N, head_count * 64)."""
    q, k, v = qkv.double().unflatten(2, (3, head_count, 64)).permute(2, 0, 3, 1, 4)
    return ((q @ k.mT / 8).softmax(-1) @ v).transpose(1, 2).flatten(2)
