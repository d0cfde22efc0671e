import jax

jax.config.update("jax_num_cpu_devices", 4)  # as tests are collected, and so before JAX starts
