"""The process that runs the model's code. Start at worker.py."""
