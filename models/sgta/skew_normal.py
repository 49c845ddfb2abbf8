"""The multivariate skew-normal distribution with the density of Eq. 3 (Azzalini and Capitanio 1999), in float32."""

import math

import torch
from torch import Tensor

MIN_EIGENVALUE = 1e-4


def compute_mean(location: Tensor, scale: Tensor, shape: Tensor, correlation: Tensor | None) -> Tensor:
    """Return the mean of the distribution for each row of the parameters, `[batch, rows, size]`.

    All rows use the same `correlation`, `[batch, size, size]`. None means the identity matrix.
    """
    return location + scale * _compute_delta(shape, correlation)[0] * math.sqrt(2 / math.pi)


def draw_sample(location: Tensor, scale: Tensor, shape: Tensor, correlation: Tensor | None) -> Tensor:
    """Return a reparameterised sample, `[batch, rows, size]`, with one factorisation of `correlation` for all rows."""
    delta, normaliser = _compute_delta(shape, correlation)
    noise = torch.randn_like(scale)
    if correlation is not None:
        noise = noise @ torch.linalg.cholesky_ex(correlation).L.mT
    # `latent` is a standard normal whose covariance with `noise` is δ. Taking its absolute value produces the skew.
    latent = ((shape * noise).sum(-1, keepdim=True) + torch.randn_like(noise[..., :1])) / normaliser
    return location + scale * (noise + delta * (latent.abs() - latent))


def _compute_delta(shape: Tensor, correlation: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return δ = ψα / √(1 + αᵀψα), `[batch, rows, size]`, and its denominator, `[batch, rows, 1]`."""
    correlated_shape = shape if correlation is None else shape @ correlation
    normaliser = (1 + (correlated_shape * shape).sum(-1, keepdim=True).clamp(min=0)).sqrt()
    return correlated_shape / normaliser, normaliser


def to_correlation_matrix(kernel: Tensor, mask: Tensor) -> Tensor:
    """Return the symmetric `kernel` as a positive definite correlation matrix, `[batch, size, size]`.

    It is scaled to a unit diagonal, then shrunk towards the identity until it is positive definite. Positions where
    `mask` is false get the rows of the identity matrix.
    """
    identity = torch.eye(kernel.shape[-1], dtype=torch.bool, device=kernel.device)
    inverse_roots = kernel.diagonal(dim1=-2, dim2=-1).clamp(min=1e-6).rsqrt() * mask
    scaled_kernel = (kernel * inverse_roots.unsqueeze(-1) * inverse_roots.unsqueeze(-2)).masked_fill(identity, 1)
    shift = (MIN_EIGENVALUE - compute_min_eigenvalues(scaled_kernel.detach())).clamp(min=0)
    return (scaled_kernel + shift * identity) / (1 + shift)


def compute_min_eigenvalues(matrices: Tensor) -> Tensor:
    """Return the smallest eigenvalue of each symmetric matrix M in `matrices`, `[batch, 1, 1]`.

    This uses power iteration, because `eigvalsh` synchronises with the device to check for errors. With c greater than
    every eigenvalue, (I - M / c) to the power 2²⁴ retains only the eigenspace of the smallest.
    """
    identity = torch.eye(matrices.shape[-1], dtype=torch.float64, device=matrices.device)
    matrix_power = identity - matrices / (torch.linalg.matrix_norm(matrices.double(), keepdim=True) + 1)
    for _ in range(4):
        matrix_power = torch.linalg.matrix_power(matrix_power, 64)
        matrix_power = matrix_power / matrix_power.diagonal(dim1=1, dim2=2).sum(1)[:, None, None]
    return (matrix_power * matrices).sum((1, 2), keepdim=True).float()
