"""The process that outlives connections and workers. It runs no model code. Start at relay.py."""
