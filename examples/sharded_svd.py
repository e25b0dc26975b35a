"""The QR and the leading singular values of one tall matrix whose rows are spread over devices.

Alone it uses all local devices. For several processes, start it once for each, with the same
--coordinator and --processes and with --process 0, 1, ... No process ever holds the whole matrix.
"""

import argparse
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

import pyfactor as pf

ROWS_PER_DEVICE, COLUMNS, KEPT = 512, 48, 4
VALUES = np.arange(1.0, COLUMNS + 1) ** -2


def cosines(rows: np.ndarray, length: int) -> np.ndarray:
    """Some rows of the orthonormal basis of the discrete cosine transform."""
    frequencies = np.arange(COLUMNS)
    waves = np.cos(np.pi / length * np.outer(rows + 0.5, frequencies))
    return waves * np.sqrt(np.where(frequencies, 2, 1) / length)


def spread_matrix(sharding: NamedSharding, values: np.ndarray) -> Array:
    """A matrix with these singular values. Each process computes only its own rows."""
    length, right = ROWS_PER_DEVICE * sharding.num_devices, cosines(np.arange(COLUMNS), COLUMNS)

    def shard(index: tuple[slice, ...] | None) -> np.ndarray:
        return (cosines(np.arange(length)[index[0]], length) * values) @ right.T

    return jax.make_array_from_callback((length, COLUMNS), sharding, shard)


def log_volume(a: Array) -> Array:
    return jnp.log(jnp.diag(pf.qr_compact(a, alg="sharded").r)).sum()


def kept_weight(a: Array) -> Array:
    left, right, _ = pf.svd_split(a, KEPT, alg="sharded")
    return jnp.sum((left @ right) ** 2) / 2


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--coordinator", help="host:port, where process 0 listens")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--process", type=int, default=0)
    args = parser.parse_args()
    if args.processes > 1:
        if not args.coordinator:
            parser.error("several processes need --coordinator")
        jax.distributed.initialize(
            args.coordinator,
            args.processes,
            args.process,
            coordinator_bind_address=args.coordinator,
        )

    mesh = jax.make_mesh((jax.device_count(),), ("rows",))
    sharding = NamedSharding(mesh, PartitionSpec("rows"))
    a, kept = spread_matrix(sharding, VALUES), VALUES * (np.arange(COLUMNS) < KEPT)
    worst = 0.0
    for loss, value, gradient in (
        (log_volume, np.log(VALUES).sum(), spread_matrix(sharding, 1 / VALUES)),
        (kept_weight, (kept**2).sum() / 2, spread_matrix(sharding, kept)),
    ):
        with jax.set_mesh(mesh):
            found, slope = jax.jit(jax.value_and_grad(loss))(a)
            miss = jnp.abs(slope - gradient).max() / jnp.abs(gradient).max()
        errors = abs(float(found) / value - 1), float(miss)
        print(f"{loss.__name__} on {mesh.size} devices: errors {errors[0]:.0e}, {errors[1]:.0e}")
        worst = np.max([worst, *errors])
    return 0 if worst < 1e-10 else 1


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("error", pf.PyfactorWarning)
    sys.exit(main())
