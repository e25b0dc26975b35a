"""`torch.func`, checkpoints, the compiler, and the settings and habits of PyTorch programs."""

import gc
import pickle
import subprocess
import sys
import weakref
from functools import partial

import numpy as np
import pytest

import pyfactor as pf
from tests.support.functions import call_on, every_function
from tests.support.helpers import (
    assert_close,
    floats,
    gaussian,
    inner,
    slope,
    warns,
    with_singular_values,
)
from tests.support.places import TORCH_CPU, TORCH_GPU, host
from tests.torch.support import along, by_backward, by_dual_numbers, by_grad, by_jvp


def step(a):
    left, right, info = pf.svd_split(a, 2)
    return pf.qr_compact(left @ right + a).q @ a * info.error * info.values.sum()


@pytest.fixture
def curve(torch_place, rng):
    """What makes a loss of a `step` from a wide complex matrix, and the slope of that loss."""
    a, da, weight = gaussian(rng, (3, 3, 4), complex)
    loss = partial(along, a=torch_place(a), da=torch_place(da), weight=torch_place(weight))
    return loss, slope(lambda x: inner(weight, step(x)), a, da)


@pytest.mark.parametrize("mode", [by_backward, by_dual_numbers, by_grad, by_jvp])
def test_first_derivatives(mode, curve, torch_place):
    assert_close(mode(curve[0](step))(torch_place(0.0)), curve[1], 1e-9)


@pytest.mark.parametrize("reentrant", [True, False])
def test_both_kinds_of_checkpoint(reentrant, curve, torch_place, torch):
    from torch.utils.checkpoint import checkpoint

    t = torch_place(0.0).requires_grad_()
    curve[0](partial(checkpoint, step, use_reentrant=reentrant))(t).backward()
    assert_close(t.grad, curve[1], 1e-9)


@pytest.mark.parametrize("inside", [False, True], ids=["backward outside", "backward inside"])
def test_a_compiled_function_breaks_its_graph(inside, curve, torch_place, torch):
    graphs, loss, t = [], curve[0](step), torch_place(0.0).requires_grad_()

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    if inside:
        torch.compile(lambda t: loss(t).backward(), backend=backend)(t)
    else:
        torch.compile(loss, backend=backend)(t).backward()
    assert_close(t.grad, curve[1], 1e-9)
    assert graphs and not any("linalg" in graph.code or "where" in graph.code for graph in graphs)


@every_function
def test_vmap_is_a_batch(name, torch_place, torch, rng):
    call, a = call_on(torch_place, name), gaussian(rng, (3, 2, 3), complex)
    found = torch.vmap(call, in_dims=1)(torch_place(a))
    for x, y in zip(floats(found), floats(call(torch_place(a.swapaxes(0, 1)))), strict=True):
        np.testing.assert_allclose(x, y, atol=1e-13)


def test_vmap_and_grad_nest_in_either_order(torch_place, torch, rng):
    a, da, weight = gaussian(rng, (3, 2, 3, 3, 4), complex)

    def loss(a, weight):
        return (weight.conj() * step(a)).real.sum()

    twice = lambda f: torch.vmap(torch.vmap(f))  # noqa: E731
    expected = slope(lambda x: inner(weight[1, 2], step(x)), a[1, 2], da[1, 2])
    for f in twice(by_grad(loss)), by_grad(lambda *xs: twice(loss)(*xs).sum()):
        gradient = host(f(torch_place(a), torch_place(weight)))
        assert_close(inner(gradient[1, 2], da[1, 2]), expected, 1e-9)


def test_jacobians_and_the_hessian_of_a_log_determinant(torch_place, torch, rng):
    a, inverse = (x := gaussian(rng, (3, 3))), np.linalg.inv(x)
    f = lambda x: pf.svd_vals(x).log().sum()  # noqa: E731
    for jacobian in torch.func.jacrev, torch.func.jacfwd:
        assert_close(jacobian(f)(torch_place(a)), inverse.T, 1e-12)
    expected = -np.einsum("jk,li->ijkl", inverse, inverse)
    assert_close(torch.func.hessian(f)(torch_place(a)), expected, 1e-12)


def test_vmap_reaches_sectors_predicates_filters_and_guesses(torch_place, torch, rng):
    a, b = torch_place(gaussian(rng, (2, 14, 12))), torch_place(gaussian(rng, (3, 4)))

    def f(a):
        blocks = pf.svd_split_blocks([a, b, b[:2], b[:1]], 5).info.values[0]
        filtered = pf.svd_trunc(a, pf.truncfilter(lambda s: s > torch.mean(s))).s
        guessed = pf.svd_trunc(a, 2, guess=a[:, :2], alg="partial").s
        return torch.cat([blocks, filtered, guessed, pf.is_hermitian(a.T @ a)[None]])

    assert_close(torch.vmap(f)(a), torch.stack([f(x) for x in a]), 1e-13)


def test_a_warning_gets_through_vmap(torch_place, torch, rng):
    a = torch_place(gaussian(rng, (2, 3, 3), complex))
    with warns(pf.GaugeWarning, "depends on the phase"):
        torch.vmap(by_grad(lambda x: pf.svd_compact(x, fixgauge=False).u.real.sum()))(a)


def test_trimming_works_under_grad_and_is_refused_under_vmap(torch_place, torch):
    a = torch_place(np.diag([3.0, 2.0, 0.0]))

    def f(x):
        return pf.svd_trunc(x, pf.trunctol(rtol=0.1), trim=True).s[-1]

    assert_close(by_grad(f)(a), np.diag([0.0, 1.0, 0.0]), 1e-15)
    with pytest.raises(ValueError, match="trim=True makes shapes depend on the values"):
        torch.vmap(f)(a[None])


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
def test_nothing_is_recorded_where_nothing_may_be(mode, torch_place, torch, rng):
    n = 17 if mode == "no_grad" else 19  # The constants for this size are made in that mode.
    a = torch_place(gaussian(rng, (n, n))).requires_grad_()
    with getattr(torch, mode)():
        assert not step(a).requires_grad
    assert by_backward(by_backward(lambda t: step(a * t).sum()))(torch_place(1.0)).isfinite()


def test_graphs_are_freed_without_the_garbage_collector(torch_place, torch, rng):
    leaf = torch_place(gaussian(rng, (40, 40)) * 0.5 ** np.arange(40)).requires_grad_()
    gc.disable()
    try:
        for backward in False, True:
            a = leaf * 1
            left, right, info = pf.svd_split(a, 2, alg="partial")
            alive = [weakref.ref(x.untyped_storage()) for x in (a, left, right, info._block)]
            if backward:
                (left @ right).sum().backward()
            del a, left, right, info
            assert [ref() is None for ref in alive] == [True] * 4
    finally:
        gc.enable()


def test_writing_to_what_backward_needs_is_an_error_and_to_anything_else_is_not(torch_place, rng):
    leaf = torch_place(gaussian(rng, (3, 3))).requires_grad_()
    s = pf.svd_compact(a := leaf * 1).s
    a.zero_()
    s.sum().backward(retain_graph=True)
    assert_close(leaf.grad, pf.project_isometric(leaf), 1e-13)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        s.mul_(2).sum().backward()


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
@pytest.mark.parametrize("api", ["legacy", "fp32_precision"])
def test_autocast_and_fast_products_cost_no_digits(api, dtype, torch_place, torch, rng):
    values = np.linspace(2, 1, 96)
    a, w = with_singular_values(rng, (128, 96), values, dtype), gaussian(rng, (128, 96), dtype)
    x, weight, settings = torch_place(a).requires_grad_(), torch_place(w), torch.backends
    if api == "legacy":
        torch.set_float32_matmul_precision("medium")
    else:
        settings.cuda.matmul.fp32_precision, settings.mkldnn.matmul.fp32_precision = "tf32", "bf16"
    try:
        with torch.autocast(x.device.type, torch.bfloat16):
            isometry = pf.left_polar(x, alg="newton_schulz").w
            isometry.backward(weight)
        assert settings.cuda.matmul.fp32_precision == "tf32"
    finally:
        torch.set_float32_matmul_precision("highest")
    (exact, _), back = pf.pullback(pf.left_polar, a.astype(np.result_type(a, float)))
    assert_close(isometry, exact, 1e-5)
    assert_close(x.grad, back((w, None)), 1e-5)


def test_results_are_plain_tensors_that_can_be_stored(torch_place, torch, rng):
    out = pf.svd_split(torch_place(gaussian(rng, (3, 4), complex)), 2)
    assert out.right.cpu().numpy().shape == (2, 4)  # A lazy conjugate would refuse.
    stored = pickle.dumps(out)
    assert b"pyfactor._torch" not in stored
    assert torch.equal(pickle.loads(stored).info.values, out.info.values)


def test_the_default_dtype_and_device_make_no_difference(torch_place, torch, rng):
    a = torch_place(gaussian(rng, (3, 4)))
    expected = step(a)
    with torch.device("meta"):
        assert torch.equal(step(a), expected)


@pytest.mark.torch
def test_what_cannot_be_factored_is_named(torch):
    eye = torch.eye(2)
    for a, error, message in [
        (eye.bfloat16(), TypeError, "bfloat16 is not supported"),
        (eye.half(), TypeError, "float16 is not supported"),
        (eye.to_sparse(), TypeError, "sparse"),
        (eye.to("meta"), pf.NoKernelError, "on the CPU or on CUDA"),
        (eye[0], ValueError, r"got shape \(2,\)"),
        (eye * np.nan, ValueError, "NaN or infinity"),
    ]:
        with pytest.raises(error, match=message):
            pf.svd_compact(a)


@pytest.mark.torch
def test_numpy_arrays_join_a_tensor_on_the_cpu_and_jax_arrays_do_not(torch):
    import jax.numpy as jnp

    assert pf.solve_triangular(2 * np.eye(2), TORCH_CPU(np.eye(2))).trace() == 1
    with pytest.raises(TypeError, match="goes only with PyTorch arrays"):
        pf.solve_triangular(jnp.eye(2), TORCH_CPU(np.eye(2)))


@pytest.mark.torch
@pytest.mark.parametrize(
    "imports", ["import torch, pyfactor as pf", "import pyfactor as pf, torch"]
)
def test_the_runtime_of_jax_never_starts(imports):
    script = f"""{imports}, jax, sys
a = torch.eye(3, requires_grad=True)
with pf.diagnostics():
    pf.svd_split_blocks({{"a": a}}, 3).info.values["a"].sum().backward()
assert "torch._dynamo" not in sys.modules
jax.config.update("jax_num_cpu_devices", 3)  # This is refused once the runtime has started.
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)


@pytest.mark.gpu
@pytest.mark.torch
def test_work_stays_on_the_current_stream(torch, rng):
    original = gaussian(rng, (256, 256))
    with torch.cuda.stream(torch.cuda.Stream()):
        source, delay = TORCH_GPU(original), TORCH_GPU(np.ones((4096, 4096)))
        # On any other stream, the factorization would overtake this product.
        a = (source * ((delay @ delay)[0, 0] / 4096)).requires_grad_()
        pf.svd_vals(a).sum().backward()
        u, _, vh = np.linalg.svd(original)
        assert_close(a.grad, u @ vh, 1e-10)


@pytest.mark.gpu
@pytest.mark.torch
def test_a_gpu_says_what_it_lacks_and_takes_nothing_from_the_host():
    a = TORCH_GPU(np.eye(40))
    for call in pf.schur_full, partial(pf.gen_eig_vals, a), partial(pf.svd_compact, alg="gesvdp"):
        with pytest.raises(pf.NoKernelError):
            call(a)
    for other in np.eye(40), a.cpu():
        with pytest.raises(TypeError, match="nothing is moved unasked"):
            pf.solve_triangular(a, other)
