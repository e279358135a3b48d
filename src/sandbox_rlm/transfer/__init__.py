"""What goes to and from the guest in bulk, each once: inputs, files, packages and outputs."""
