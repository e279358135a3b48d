"""What a session, a connection and a step can be doing, and what moves them on.

Nothing here does I/O or reads a clock: time comes in as an argument. Only the host uses these.
"""
