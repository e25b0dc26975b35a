"""The factorizations at 70 digits, in the library's order and gauge, and their derivatives.

Nothing here comes from the package. Matrices are NumPy arrays of mpmath numbers. `tie` is the
relative distance up to which two magnitudes tie: √eps of the precision that is under test.
"""

import mpmath
import numpy as np

mp = mpmath.mp.clone()
mp.dps = 70
# Far below the gaps that rounding leaves in a multiplet, and its square far above our own rounding.
STEP = mp.mpf(10) ** -23


def exact(x):
    x = np.asarray(x)
    return np.array([mp.convert(entry) for entry in x.ravel().tolist()], object).reshape(x.shape)


def rounded(x):
    x = np.asarray(x).astype(complex)
    return x if x.imag.any() else x.real


def _adjoint(x):
    return x.conj().T


def _length(x):
    return mp.sqrt(sum(abs(entry) ** 2 for entry in x))


def _solved(routine, a):
    """`routine` of the normalised matrix, since mpmath has absolute thresholds, and the scale."""
    scale = max(abs(a).flat) or mp.one
    results = routine(mp.matrix((a / scale).tolist()))
    return *(np.array(x if isinstance(x, list) else x.tolist(), object) for x in results), scale


def _phases(vectors, tie):
    """What makes the first of the largest entries of each column real and positive."""
    phases = []
    for column in vectors.T:
        least = max(abs(column)) * (1 - tie)
        pivot = next(entry for entry in column if abs(entry) >= least)
        phases.append(abs(pivot) / pivot)
    return np.array(phases, object)


def _ordered(values, indices, keys, tie):
    """Descending in the first key, and each run of ties in the next ones."""
    key, *later = keys
    runs = []
    for i in sorted(indices, key=lambda i: -key(values[i])):
        if not runs or key(values[runs[-1][0]]) - key(values[i]) > tie * abs(values[i]):
            runs.append([])
        runs[-1].append(i)
    return [i for run in runs for i in (_ordered(values, run, later, tie) if later else run)]


def _same_way(x, y, tie):
    return abs(mp.sign(x) - mp.sign(y)) <= tie


def _ties(x, y, tie):
    """Partners, which are ±λ or a conjugate pair, tie within √eps, and others within eps^⅔."""
    partners = _same_way(x, -y, tie) or _same_way(x, mp.conj(y), tie)
    return abs(abs(x) - abs(y)) <= abs(y) * (tie if partners else tie ** (4 / 3))


def by_magnitude(tie, values, *vectors, ascending=False):
    """Next comes the first by magnitude, or one that ties with it and has a larger real part."""
    rest, order = (
        sorted(range(len(values)), key=lambda i: abs(values[i]), reverse=not ascending),
        [],
    )
    while rest:
        # Values that point the same way never pass each other.
        rivals = [
            i
            for place, i in enumerate(rest)
            if _ties(values[rest[0]], values[i], tie)
            and not any(_same_way(values[j], values[i], tie) for j in rest[:place])
        ]
        order.append(_ordered(values, rivals, (mp.re, mp.im, mp.re), tie)[0])
        rest.remove(order[-1])
    return [x[..., order] for x in (values, *vectors)]


def qr(a):
    """Gram-Schmidt, twice for each column."""
    q = a[:, : min(a.shape)].copy()
    for j in range(q.shape[1]):
        for _ in range(2 if j else 0):
            q[:, j] -= q[:, :j] @ (_adjoint(q[:, :j]) @ q[:, j])
        q[:, j] /= _length(q[:, j]) or 1
    return q, _adjoint(q) @ a


def pivot_order(a):
    rest, order = a, []
    for _ in range(min(a.shape)):
        lengths = [-1 if j in order else _length(column) for j, column in enumerate(rest.T)]
        order.append(lengths.index(max(lengths)))
        unit = rest[:, order[-1:]] / (max(lengths) or 1)
        rest = rest - unit @ (_adjoint(unit) @ rest)
    return order + [j for j in range(a.shape[1]) if j not in order]


def complement(basis):
    """The projector onto what the columns leave. It stands in for any basis of that space."""
    return exact(np.eye(len(basis))) - basis @ _adjoint(basis)


def svd(a, tie):
    if a.shape[0] < a.shape[1]:
        v, s, uh, scale = _solved(mp.svd, _adjoint(a))
        u, vh = _adjoint(uh), _adjoint(v)
    else:
        u, s, vh, scale = _solved(mp.svd, a)
    phases = _phases(u, tie)
    return u * phases, s.ravel() * scale, vh * phases.conj()[:, None]


def eigh(a, tie):
    w, v, scale = _solved(mp.eigh, (a + _adjoint(a)) / 2)
    return w.ravel() * scale, v * _phases(v, tie)


def gen_eigh(a, b, tie):
    w, v = eigh(b, tie)
    root = (v / np.array([mp.sqrt(x) for x in w], object)) @ _adjoint(v)
    w, v = eigh(root @ a @ root, tie)
    return w, root @ v * _phases(root @ v, tie)


def eig(a, tie):
    if len(a) == 1:
        return a[0], exact([[1.0]])
    w, v, scale = _solved(mp.eig, a)
    v = v / np.array([_length(column) for column in v.T], object)
    return by_magnitude(tie, w * scale, v * _phases(v, tie))


def schur(a, tie):
    w, v = eig(a, tie)
    z = qr(v)[0]
    z = z * _phases(z, tie)
    return _adjoint(z) @ a @ z, z, w


def inverse(a):
    return np.array(mp.inverse(mp.matrix(a.tolist())).tolist(), object)


def exponential(a):
    return np.array(mp.expm(mp.matrix(a.tolist())).tolist(), object)


def squareroot(a):
    root, scale = _solved(lambda a: [mp.sqrtm(a)], a)
    return root * mp.sqrt(scale)


def logarithm(a):
    log, scale = _solved(lambda a: [mp.logm(a)], a)
    return log + exact(np.eye(len(a))) * mp.log(scale)


def power(a, p):
    return exponential(logarithm(a) * p)


def truncated(cut, tie, *spectrum):
    """The error, then the first `cut.rank` values and columns, padded to `cut.width`."""
    spectrum = by_magnitude(tie, *spectrum, ascending=cut.ascending)
    kept = (np.arange(cut.width) < cut.rank).astype(int).astype(object)
    return np.array(_length(spectrum[0][cut.rank :])), *(
        x[..., : cut.width] * kept for x in spectrum
    )


def solve_triangular(t, b, side, lower, adjoint):
    t = np.tril(t) if lower else np.triu(t)
    solver = _adjoint(inverse(t)) if adjoint else inverse(t)
    return solver @ b if side == "left" else b @ solver


def derivative(f, a, da):
    """Of the array `f(a + t da)` at 0, by a central difference."""
    a, step = exact(a), exact(da) * STEP
    return rounded((f(a + step) - f(a - step)) / (2 * STEP))


def second_derivative(f, a, da, db):
    """Of the array `f(a + s da + t db)`, once in each of `s` and `t`."""
    a, x, y = exact(a), exact(da) * STEP, exact(db) * STEP
    return rounded((f(a + x + y) - f(a + x - y) - f(a - x + y) + f(a - x - y)) / (4 * STEP**2))
