"""What a check can find, and what the user is told to do about it."""

from ..._core.errors import ConvergenceWarning, DegeneracyWarning, GaugeWarning, PyfactorWarning
from ..._core.options import Tolerances
from ..._core.warnings import Problem

# `{size}` is the excess relative to the (co)tangents, and `{form}` the form that avoids it.
PHASE = Problem(
    "phase",
    GaugeWarning,
    "the loss depends on the phase of a vector (relative size {size}), which is arbitrary with "
    "fixgauge=False. Use fixgauge=True, or a loss that the phases leave unchanged.",
)
CLUSTER_BASIS = Problem(
    "cluster_basis",
    GaugeWarning,
    "the loss depends on the basis among the vectors of repeated values (relative size {size}), "
    "which the input does not determine. Make it invariant under rotations of that basis. A loss "
    "that also uses those values, or forward mode, needs {form}.",
)
CLUSTER_VALUES = Problem(
    "cluster_values",
    DegeneracyWarning,
    "the loss uses repeated values in a way that their cotangents do not determine (relative size "
    "{size}), so the gradient may be wrong. If it tells them apart, it has no derivative. "
    "Otherwise use {form}.",
)
CLUSTER_SPLIT = Problem(
    "cluster_split",
    DegeneracyWarning,
    "the tangent splits repeated values (relative size {size}), so this forward-mode or "
    "second-order derivative may be wrong. Use {form}.",
)
NEAR_TIES = Problem(
    "near_ties",
    DegeneracyWarning,
    "values lie so close that rounding, divided by their gap, may change the gradient by a "
    "relative {size}. Use {form}.",
)
NEAR_TIES_TWICE = Problem(
    "near_ties_twice",
    DegeneracyWarning,
    "values lie so close that rounding, divided by their gap, may change the second derivative by "
    "a relative {size}. Use {form}.",
    order=2,
)
CUT = Problem(
    "cut",
    DegeneracyWarning,
    "the truncation cuts through repeated values and the derivative depends on which of them are "
    "kept (relative size {size}), so it does not exist. Keep another number, or use truncrank(k, "
    "multiplet_tol=1e-4) to drop the multiplet whole, or `& trunctol(rtol=...)` if the values are "
    "zeros. If they are distinct but too small for this precision, keep fewer, or go from float32 "
    "to float64.",
)
NULL_VECTORS = Problem(
    "null_vectors",
    GaugeWarning,
    "the loss depends on the vectors of a zero singular value (relative size {size}), which the "
    "input does not determine. Discard the zeros: truncate with trunctol(rtol=...), in svd_trunc, "
    "svd_split or their forms for blocks. For the null spaces themselves, use left_null_trunc and "
    "right_null_trunc with that truncation.",
)
NULL_VALUES = Problem(
    "null_values",
    DegeneracyWarning,
    "the matrix is rank-deficient and the derivative reaches its null part (relative size "
    "{size}), so it is wrong in directions that raise the rank. Start from a matrix of full rank. "
    "Or, for the derivative at fixed rank, truncate with trunctol(rtol=...): in svd_split for "
    "factors and values, and in left_null_trunc or right_null_trunc for a null space.",
)
NULL_POWER = Problem(
    "null_power",
    DegeneracyWarning,
    "a kept singular value is zero, and its root or inverse has no derivative. Discard the zeros "
    "with `& trunctol(rtol=...)`, or, in a split, use powers (1, 0) for a tall or square matrix, "
    "and (0, 1) for a wide one.",
)
BOND_BASIS = Problem(
    "bond_basis",
    GaugeWarning,
    "the loss changes when a unitary rotates the new bond (relative size {size}), so the gradient "
    "is not that of the returned factors. Contract the bond or, for a fixed basis, use {form}. "
    "The spectrum of a truncated form is in info.values.",
)
DEPENDENT_COLUMNS = Problem(
    "dependent_columns",
    DegeneracyWarning,
    "the matrix, or its leading square block, is rank-deficient, and the derivative reaches the "
    "part of the factors that it does not determine (relative size {size}). Use {form}.",
)
ROUNDING = Problem(
    "rounding",
    DegeneracyWarning,
    "the matrix, or its leading square block, is so close to rank-deficient that rounding may "
    "change the gradient by a relative {size}. Use {form}.",
)
SMALL_VALUES = Problem(
    "small_values",
    DegeneracyWarning,
    "the matrix is so close to rank-deficient that rounding may change the gradient by a relative "
    "{size}. If the loss contracts the two factors, use left_orth, right_orth or svd_split.",
)
DEFECTIVE = Problem(
    "defective",
    DegeneracyWarning,
    "the derivative reaches an eigenvalue at which the matrix is defective, or so ill-conditioned "
    "that rounding cannot tell (relative size {size}), and does not exist there. Leave that value "
    "out of the loss, and info.error too if it is a discarded one. Forward mode needs it out of "
    "the result: eig_trunc (of b⁻¹a, for a pencil) can keep just the others. The span of a whole "
    "Jordan block has a gradient, as leading columns of the z of schur_full. If the value is in "
    "fact simple, factor a similar matrix t⁻¹ a t that is closer to normal (for a pencil, with "
    "t⁻¹ b t), or go from float32 to float64.",
)
ILL_CONDITIONED = Problem(
    "ill_conditioned",
    DegeneracyWarning,
    "the derivative reaches an eigenvalue that is simple but ill-conditioned: the matrix is far "
    "from normal, and the condition number is {size}. Rounding is amplified at least that much. "
    "Factor a similar matrix t⁻¹ a t that is closer to normal (for a pencil, with t⁻¹ b t).",
)
DISCARDED_CLUSTER = Problem(
    "discarded_cluster",
    DegeneracyWarning,
    "discarded eigenvalues repeat (relative size {size}), so the second derivative of info.error "
    "may be wrong. Differentiate info.error only once, or use a loss without it.",
    order=2,
)
ROUGH_FUNCTION = Problem(
    "rough_function",
    DegeneracyWarning,
    "f has no finite derivative at an eigenvalue that the derivative reaches (relative size "
    "{size}). Smooth f there. If those eigenvalues are zeros that stay zero, such as padding, "
    "make f flat around them: where(abs(w) > cut, f(where(abs(w) > cut, w, 1)), 0), for a cut "
    "above the rounding.",
)
NOT_ELEMENTWISE = Problem(
    "not_elementwise",
    PyfactorWarning,
    "f is not elementwise: its value at one eigenvalue depends on the others, as with w.min() or "
    "softmax, so the derivative is wrong. Let f close over that number, computed from "
    "eigh_vals(a), and normalise the resulting matrix. A shift that then cancels should come from "
    "eigh_vals(stop_gradient(a)), since the values may repeat.",
)
UNCONVERGED_DERIVATIVE = Problem(
    "unconverged_derivative",
    ConvergenceWarning,
    "the iteration for the derivative stopped at a relative residual of {size}. Use alg='full' or, "
    "for an operator, raise max_products.",
)
UNCONVERGED_FACTORS = Problem(
    "unconverged_factors",
    ConvergenceWarning,
    "the partial solver stopped at a relative residual of {size} without showing a gap at the cut. "
    "Use alg='auto' or 'partial', which fall back to the full factorization, or another rank.",
)


def worded(problem: Problem, form: str, tol: Tolerances) -> Problem:
    """`problem`, with advice that names the other `form`, and a cutoff that suits the precision."""
    text = problem.text.replace("{form}", form).replace("rtol=...", f"rtol={10 * tol.rank:.0e}")
    return problem._replace(text=text)
