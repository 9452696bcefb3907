import pytest
import torch
import torch.nn.functional as F

from splitfl.engines.torch import blocked_attention


@pytest.mark.parametrize("length", [1, 100, 200, 300])
@pytest.mark.parametrize(("is_masked", "is_causal"), [(False, True), (True, True), (True, False), (False, False)])
def test_it_gives_what_torch_does_with_its_gradients(length, is_masked, is_causal):
    torch.manual_seed(0)
    given = [torch.randn(2, length, heads, size).transpose(1, 2) for heads, size in ((6, 8), (2, 8), (2, 4))]
    given = [x.requires_grad_() for x in given]
    mask = (torch.rand(2, 1, length, length) < 0.5) | torch.eye(length, dtype=torch.bool) if is_masked else None
    visible = torch.ones(length, length, dtype=torch.bool) if mask is None else mask

    ours = blocked_attention.attend(*given, mask, is_causal, 0.7)
    theirs = F.scaled_dot_product_attention(
        *given, visible.tril() if is_causal else visible, scale=0.7, enable_gqa=True
    )
    torch.testing.assert_close(ours, theirs)
    outer = torch.randn_like(theirs)
    gradients = (torch.autograd.grad(result, given, outer) for result in (ours, theirs))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_large_scores_keep_their_differences_in_bf16():
    torch.manual_seed(0)
    query, key, value = (torch.randn(1, 2, 40, 16).bfloat16() for _ in range(3))
    query[..., 0] = key[..., 0] = 100
    exact = F.scaled_dot_product_attention(query.double(), key.double(), value.double(), is_causal=True)
    torch.testing.assert_close(
        blocked_attention.attend(query, key, value, None, True).double(), exact, atol=0.03, rtol=0
    )
