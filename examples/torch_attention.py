"""vkaccel's attention as a PyTorch function, with gradients that are checked. It needs `pip install torch`."""

import torch

import vkaccel


def as_array(tensor):
    return None if tensor is None else tensor.detach().cpu().float().numpy()


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, bias=None, causal=None):
        out, lse = vkaccel.attention(*map(as_array, (q, k, v)), bias=as_array(bias), causal=causal, return_lse=True)
        ctx.save_for_backward(q, k, v, bias)
        ctx.causal, ctx.results = causal, (out, lse)
        return torch.tensor(out).to(q)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad_out):
        *operands, bias = map(as_array, ctx.saved_tensors)
        gradients = vkaccel.attention_backward(
            as_array(grad_out), *operands, *ctx.results, bias=bias, causal=ctx.causal
        )
        pairs = zip(gradients, ctx.saved_tensors, strict=True)
        return *(None if x is None else torch.from_numpy(gradient).to(x) for gradient, x in pairs), None


torch.manual_seed(0)
shapes = (2, 8, 50, 64), (2, 2, 70, 64), (2, 2, 70, 32), (1, 8, 50, 70)
leaves = [torch.randn(shape, requires_grad=True) for shape in shapes]
ours = torch.autograd.grad(Attention.apply(*leaves).square().sum(), leaves)
out = torch.nn.functional.scaled_dot_product_attention(*leaves, enable_gqa=True)
torch.testing.assert_close(ours, torch.autograd.grad(out.square().sum(), leaves), rtol=1e-4, atol=1e-4)
print("dq, dk, dv and dbias agree with PyTorch's")
