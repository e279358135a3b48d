"""The worker. Standard library only, Python 3.10 or later; it runs in the sandbox, beside a copy of `protocol`."""
