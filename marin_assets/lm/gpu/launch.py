"""What the kernels share. Each gets whole arrays, and finds its own tile by its place in the grid."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array

SMALLEST_TILE = 16
"""Tensor cores take no fewer rows or columns."""


def launch(
    kernel: Callable[..., None], grid: tuple[int, ...], outputs: Any, *inputs: Any, warps: int, interpret: bool
) -> Any:
    """Two stages of prefetching fit the 99 KiB of shared memory that the smaller GPUs give a block."""
    parameters = triton.CompilerParams(num_warps=warps, num_stages=2)
    shapes = jax.tree.map(lambda like: jax.ShapeDtypeStruct(like.shape, like.dtype), outputs)
    return pl.pallas_call(kernel, shapes, grid=grid, compiler_params=parameters, interpret=interpret)(*inputs)


def product(a: Array, b: Array) -> Array:
    """Summed in f32. Operands in f32 are not rounded."""
    precision = "highest" if a.dtype == jnp.float32 else "default"
    return jnp.dot(a, b, precision=precision, preferred_element_type=jnp.float32)


def tile(number: Array, size: int) -> Any:
    return pl.ds(pl.multiple_of(number * size, size), size)
