"""Energy and susceptibility of the XX chain at finite temperature, as derivatives in PyTorch.

H = Σ (SˣSˣ + SʸSʸ) − h Σ Sᶻ. Trotter gates build exp(−βH/2) as a matrix product operator, whose
squared norm is Z. At h = 0, spin flip repeats its singular values, and a field splits them. That
breaks the derivatives of `torch.linalg.svd`, but not those of `pf.svd_split`. The results are
checked against the solution by free fermions.
"""

import argparse
import sys
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

import pyfactor as pf

SITES, CHI, STEPS, BETA = 8, 16, 8, 1.0
TOLERANCE = 2e-4  # Relative. The Trotter steps cause nearly all of the error.

# A matrix -> (an isometry, the rest), with a bond of at most χ between them
Split = Callable[[Tensor], tuple[Tensor, Tensor]]


def by_pyfactor(matrix: Tensor) -> tuple[Tensor, Tensor]:
    # Neither a cut through a multiplet nor the vectors of a zero have a derivative.
    trunc = pf.truncrank(CHI, multiplet_tol=1e-6) & pf.trunctol(rtol=1e-8)
    left, right, _ = pf.svd_split(matrix, trunc, powers=(0, 1), trim=True)
    return left, right


def by_torch(matrix: Tensor) -> tuple[Tensor, Tensor]:
    u, s, vh = torch.linalg.svd(matrix, full_matrices=False)
    rank = min(CHI, int((s > 1e-8 * s[0]).sum()))
    return u[:, :rank], s[:rank, None] * vh[:rank]


def sweep(chain: list[Tensor], gate: Tensor, split: Split) -> list[Tensor]:
    """Apply `gate` to each bond of `chain[site][left, out, in, right]`, and mirror the chain."""
    done, centre = [], chain[0]
    for tensor in chain[1:]:
        pair = torch.einsum("laim,mbjr,cdab->lcidjr", centre, tensor, gate)
        left, right = split(pair.reshape(4 * len(centre), -1))
        done.append(left.reshape(len(centre), 2, 2, -1))
        centre = right.reshape(len(right), 2, 2, -1)
    return [tensor.transpose(0, 3) for tensor in reversed([*done, centre])]


def log_z(beta: Tensor, h: Tensor, split: Split) -> Tensor:
    bond = beta.new_zeros(4, 4)
    bond[1, 2] = bond[2, 1] = 0.5
    # A sweep there and back is one Trotter step of second order.
    gate = pf.exponential(-beta / (4 * STEPS) * bond).reshape(2, 2, 2, 2)
    # The field commutes with the bonds, so all of it can act first.
    site = torch.diag(torch.exp(beta * h / 2 * beta.new_tensor([0.5, -0.5])))
    chain = [(site / site.norm()).reshape(1, 2, 2, 1)] * SITES
    for _ in range(2 * STEPS):
        chain = sweep(chain, gate, split)
    # All tensors but the first are isometries.
    return 2 * (SITES * site.norm().log() + chain[0].norm().log())


def observables(split: Split, device: str) -> tuple[float, float]:
    """The energy −∂ ln Z/∂β and the susceptibility (∂² ln Z/∂h²)/β, per site."""
    beta, h = torch.tensor([BETA, 0], dtype=torch.float64, device=device, requires_grad=True)
    by_beta, by_h = torch.autograd.grad(log_z(beta, h, split), (beta, h), create_graph=True)
    (curvature,) = torch.autograd.grad(by_h, h)
    return -by_beta.item() / SITES, curvature.item() / (BETA * SITES)


def exact() -> tuple[float, float]:
    """The fermions of the open chain have the energies cos(πk/(SITES + 1))."""
    modes = torch.cos(torch.pi * torch.arange(1, SITES + 1, dtype=torch.float64) / (SITES + 1))
    tanh = torch.tanh(BETA * modes / 2)
    return -(modes * tanh).mean().item() / 2, BETA * (1 - tanh**2).mean().item() / 4


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    args = parser.parse_args(argv)
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("argument --device: PyTorch finds no CUDA device")

    found, expected = observables(by_pyfactor, args.device), exact()
    rival = observables(by_torch, args.device)
    print(f"{'':<17}{'energy':>13}{'susceptibility':>16}")
    for name, row in ("free fermions", expected), ("pf.svd_split", found), ("torch.linalg", rival):
        print(f"{name:<17}{row[0]:>13.6g}{row[1]:>16.6g}")
    passed = all(abs(x / y - 1) <= TOLERANCE for x, y in zip(found, expected, strict=True))
    print(f"pyfactor is {'within' if passed else 'NOT within'} a relative {TOLERANCE:.0e}")
    return 0 if passed else 1


if __name__ == "__main__":
    warnings.simplefilter("error", pf.PyfactorWarning)
    sys.exit(main())
