"""Faults that could hang or kill a process. `python -m tests.julia.faults NAME...` runs some.

They share a process where they can, since starting Julia costs more than they do.
"""

import ctypes
import faulthandler
import gc
import os
import signal
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pyfactor as pf
from tests.support.helpers import assert_close, gaussian

FUNCTIONS = Path(__file__).with_name("functions.jl")
RULES = Path(__file__).with_name("rules")
SECONDS = 300
MESSAGE = 'λ went "wrong"'


def function(name, outputs=lambda x, **_: x):
    return pf.julia.function(name, outputs, file=FUNCTIONS)


def number(name):
    return int(function(name, np.int64(0))(0))


def works():
    assert pf.svd_vals(np.diag([1.0, -3.0]), backend="julia").tolist() == [3.0, 1.0]


def compiled(name, size, **keywords):
    """XLA runs a small program on the thread that calls it, and a large one on its own."""
    f = function(name)
    return jax.jit(lambda x: f(x @ x, **keywords))(np.eye(size)).block_until_ready()


def once_busy(action):
    """The file of a `busy` call; `action(file)` follows on another thread once it is there."""
    file = Path(tempfile.mkdtemp(dir=os.environ["SCRATCH"])) / "busy"

    def watch():
        while not file.exists():
            time.sleep(0.01)
        action(file)

    threading.Thread(target=watch, daemon=True).start()
    return str(file)


FORKS = []
count_fork = ctypes.CFUNCTYPE(None)(lambda: FORKS.append(1))


def loaded(library):
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line.split(maxsplit=5)[-1] for line in lines if f"/{library}.so" in line}


def start_while_jax_is_busy():
    """A fork hangs in OpenBLAS's handler only at times, so forks are counted as well."""
    assert ctypes.CDLL(None)["__register_atfork"](count_fork, None, None, None) == 0
    cxx, probe = loaded("libstdc++"), os.environ.get("JULIA_PROBE_LIBSTDCXX")
    started = threading.Event()

    def factor():
        while not started.is_set():
            jnp.linalg.svd(np.tri(400))[0].block_until_ready()

    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(factor)
        try:
            pf.julia.start()
        finally:
            started.set()
        busy.result()
    works()
    # Julia starts processes of its own to precompile.
    assert number("child_status") == 0
    assert not FORKS
    assert len(cxx) == 1 and loaded("libstdc++") == cxx
    assert os.environ.get("JULIA_PROBE_LIBSTDCXX") == probe


def clashing_library():
    """Python holds a library with the name of one of Julia's, but not what Julia needs of it."""
    (original,) = loaded("libstdc++")
    other = Path(os.environ["SCRATCH"], "libunwind.so.8")
    other.write_bytes(Path(original).read_bytes().replace(b"libstdc++.so.6", b"libunwind.so.8"))
    ctypes.CDLL(other)
    cause = "cannot run with the libraries that Python has loaded: .*(unw|_UL)"
    os.environ["PYFACTOR_JULIA_TRANSPORT"] = "juliacall"
    with pytest.raises(pf.julia.JuliaError, match=cause):
        pf.julia.start()
    del os.environ["PYFACTOR_JULIA_TRANSPORT"]
    with pytest.warns(RuntimeWarning, match=cause):
        works()


def package_of_juliacall():
    """A project has its own version of a package that PythonCall has loaded."""
    project = Path(os.environ["SCRATCH"], "MacroTools")
    (project / "src").mkdir(parents=True)
    (project / "src" / "MacroTools.jl").write_text("module MacroTools end")
    (project / "Project.toml").write_text(
        'name = "MacroTools"\nuuid = "1914dd2f-81c6-5fcd-8719-6d5c9610ff09"'
    )
    (project / "f.jl").write_text("import MacroTools; f(x) = 2x, nothing")
    f = pf.julia.function("f", np.ones(()), file=project / "f.jl", project=project)
    with pytest.warns(pf.julia.JuliaWarning, match="another version of MacroTools"):
        assert f(1.0) == 2


def rule_and_warning():
    """In a process that has not loaded ChainRulesCore yet."""
    with pytest.raises(pf.julia.JuliaError, match="ChainRulesCore is not installed"):
        function("no_pullback")(1.0)
    inverse = pf.julia.function("Base.inv", lambda a: a, project=RULES)
    assert jax.jit(jax.grad(lambda a: inverse(a).sum()))(np.full((1, 1), 2.0)) == -0.25
    with pytest.warns(pf.julia.JuliaWarning, match="is off by"):
        compiled("grumbling", 200)


def scan():
    """At this size XLA runs callbacks on its own threads, where a collection can deadlock."""
    a = gaussian(np.random.default_rng(0), (200, 200))

    def step(x, _):
        u, s, vh = pf.svd_compact(function("collecting")(x), backend="julia")
        return (u * s[None]) @ vh, None

    def loss(a):
        return jnp.vdot(a.T, jax.lax.scan(step, a, length=4)[0])

    assert_close(jax.jit(jax.grad(loss))(a), 32 * a.T, 1e-9)


def threads():
    collecting, with_tasks = function("collecting"), function("with_tasks")
    gradient = jax.jit(jax.grad(lambda x: (collecting(x @ x) / 2).trace()))

    def work(seed):
        for i in range(6):
            a = gaussian(np.random.default_rng([seed, i]), (200, 200))
            assert_close(gradient(a), 2 * a.T, 1e-13)
            assert_close(collecting(a, full=i == seed), 2 * a, 0)
            assert_close(with_tasks(a), 2 * a, 0)
            assert_close(np.matmul(*pf.qr_compact(a, backend="julia")), a, 1e-13)
            gc.collect(2 if i == seed else 0)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def resident_bytes(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def memory():
    """10,000 calls, whose pullbacks are never called. Keeping one array of each would be 80 MB."""
    twice, x = function("twice"), np.ones(1000)

    @jax.jit
    def calls(x):
        return jax.lax.scan(lambda x, _: (jax.vjp(twice, x)[0] / 2, None), x, length=4500)[0]

    def after_5000_calls():
        assert_close(calls(x), x, 0)
        for _ in range(500):
            twice(x)
        gc.collect()
        live = number("live_bytes")
        resident = sum(map(resident_bytes, {os.getpid(), number("process_id")}))
        return np.array([live, resident, sys.getallocatedblocks()])

    rounds = np.array([after_5000_calls() for _ in range(4)])
    live, _, blocks = rounds[2] - rounds[0]
    # Resident memory may step up once with no more live objects. A leak grows in every round.
    assert live < 100e3 and blocks < 1000 and np.diff(rounds[:, 1]).min() < 10e6, rounds


def exception():
    with pytest.raises(pf.julia.JuliaError, match=MESSAGE):
        function("failing")(1.0, text=MESSAGE)
    works()
    for size in (2, 200):
        with pytest.raises(jax.errors.JaxRuntimeError, match=MESSAGE):
            compiled("failing", size, text=MESSAGE)
        works()
    with pytest.raises(jax.errors.JaxRuntimeError, match=MESSAGE):
        float(jax.grad(lambda x: function("failing_pullback")(x, text=MESSAGE))(1.0))
    with pytest.raises(pf.julia.JuliaError, match="in bottomless"):
        function("bottomless")(1.0)
    with pytest.raises(pf.julia.JuliaError, match="λλλ"):
        function("failing")(1.0, text="λ" * 100_000)
    works()


def killed_worker():
    os.kill(number("process_id"), signal.SIGKILL)
    with pytest.raises(pf.julia.JuliaError, match="worker ended with status -9"):
        works()
    pid = number("process_id")
    with pytest.raises(jax.errors.JaxRuntimeError, match="worker ended with status -9"):
        compiled("busy", 200, file=once_busy(lambda _: os.kill(pid, signal.SIGKILL)))
    works()


def ctrl_c():
    def press(_=None):
        os.killpg(os.getpid(), signal.SIGINT)

    def press_and_release(file):
        press()
        time.sleep(0.3)
        file.unlink()

    with pytest.raises(KeyboardInterrupt):
        press()
        time.sleep(SECONDS)
    works()

    file = once_busy(press)
    with pytest.raises(KeyboardInterrupt):
        function("busy")(1.0, file=file)
    os.unlink(file)
    works()

    for size in (2, 200):
        # JAX may finish its program first, and it wraps whatever a callback raises.
        with pytest.raises((KeyboardInterrupt, jax.errors.JaxRuntimeError)) as caught:
            compiled("busy", size, file=once_busy(press_and_release))
        assert "KeyboardInterrupt" in caught.exconly()
        works()


def no_socket():
    descriptors = Path(f"/proc/{number('process_id')}/fd").iterdir()
    targets = [os.readlink(path) for path in descriptors if path.is_symlink()]
    assert targets and not [target for target in targets if target.startswith("socket")]


def fork():
    """The child gets a worker of its own, and leaves the parent's Julia alone."""
    pid = number("process_id")
    os.environ.pop("PYFACTOR_JULIA_TRANSPORT", None)
    if (child := os.fork()) == 0:
        try:
            works()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert number("process_id") == pid


def imported_first():
    """As it comes, juliacall leaves signals to Python, and is not safe on XLA's threads."""
    from juliacall import Main

    os.environ["PYFACTOR_JULIA_TRANSPORT"] = "juliacall"
    with pytest.raises(pf.julia.JuliaError, match="PYTHON_JULIACALL_HANDLE_SIGNALS=yes"):
        works()
    del os.environ["PYFACTOR_JULIA_TRANSPORT"]
    scan()
    assert Main.seval("1 + 1") == 2


def imported_first_with_signals():
    """The user's own calls go on beside ours."""
    os.environ.update(PYTHON_JULIACALL_HANDLE_SIGNALS="yes", PYTHON_JULIACALL_THREADS="1,1")
    from juliacall import Main

    works()
    with ThreadPoolExecutor(1) as pool:
        ours = pool.submit(scan)
        while not ours.done():
            assert Main.seval("GC.gc(false); sum(ones(1000))") == 1000
            time.sleep(0.05)
        ours.result()


def leave_busy():
    """Another thread is in a call that never ends."""
    started = threading.Event()
    keywords = {"file": once_busy(lambda _: started.set())}
    threading.Thread(target=function("busy"), args=(1.0,), kwargs=keywords, daemon=True).start()
    started.wait()


def leave_program():
    """So is a program of this thread, which JAX waits for at exit, as after Ctrl-C."""
    returned, decided = threading.Event(), threading.Event()

    def release_if_awaited(file):
        if not returned.wait(1):
            file.unlink()
        decided.set()

    file = once_busy(release_if_awaited)
    x = jnp.eye(300)
    busy = jax.jit(partial(function("busy"), file=file)).lower(x).compile()
    # Only older versions of JAX return at once, and only if the input is not ready.
    busy(jax.jit(lambda x: jax.lax.fori_loop(0, 100, lambda _, y: y @ x, x))(x))
    returned.set()
    decided.wait()
    if not os.path.exists(file):
        leave_busy()


def report():
    print(f"{pf.julia.start()} in process {number('process_id')}", flush=True)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    # A shell starts its background jobs with Ctrl-C ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for name in sys.argv[1:]:
        faulthandler.dump_traceback_later(SECONDS, exit=True)
        globals()[name]()
        print(f"passed {name}", flush=True)
