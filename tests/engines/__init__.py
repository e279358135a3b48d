"""Real container engines for the tests. `run` starts one, and `plugin` points the tests at one."""
