"""What goes wrong at a provider, in a guest or on the host. `no_sandbox_is_left` checks the end of each test."""
