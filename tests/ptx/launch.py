"""Makes `implementation="interpret"` compile each kernel for a GPU, and emulate its PTX."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import numpy as np

from jaxdecode.bench import compiled
from jaxdecode.core import launch
from tests.ptx.machine import Kernel


def compile_kernel(function, *operands, gpu=compiled.H100):
    """The one kernel that `function` launches."""
    [report] = compiled.describe(function, *operands, mesh=compiled.gpu_mesh(gpu)).kernels
    assert ".target sm_{}{}".format(*gpu.capability) in report
    return Kernel(report)


@contextlib.contextmanager
def emulated(gpu=compiled.H100):
    """Yields a log of each launch: the kernel's name, and each block's `Cost`."""
    from pallas_kernels import tiles

    real_launch, log = tiles.launch, []

    def emulated_launch(*args, **kwargs):
        function = real_launch(*args, **kwargs)

        def call(*operands):
            types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), operands)
            kernel = compile_kernel(function, *types, gpu=gpu)
            out_types, tree = jax.tree.flatten(jax.eval_shape(function, *types))

            def run(*inputs):
                outputs, costs = worker.submit(
                    kernel, list(map(np.array, inputs)), out_types
                ).result()
                log.append((kernel.name, costs))
                return outputs

            return tree.unflatten(jax.pure_callback(run, out_types, *jax.tree.leaves(operands)))

        return call

    with (
        ThreadPoolExecutor(1) as worker,
        mock.patch.object(tiles, "launch", emulated_launch),
        mock.patch.object(launch.Kernel, "interpreted", launch.Kernel.__call__),
    ):
        # Start the worker from here: XLA's threads flush subnormals, and so would their children.
        worker.submit(int).result()
        jax.clear_caches()  # Neither side may reuse the other's traces.
        try:
            yield log
        finally:
            jax.clear_caches()
