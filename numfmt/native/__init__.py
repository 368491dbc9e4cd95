"""CPU kernels on plain arrays, behind `jax.ffi`, and their build. Nothing here is public."""
