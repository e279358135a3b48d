"""What goes to and from the guest in bulk, each once: the worker, inputs, files, packages and outputs."""
