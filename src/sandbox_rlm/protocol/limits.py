"""The limits that both sides enforce. docs/reference.md states them for users."""

KiB = 1024
MiB = 1024 * KiB

MAX_INPUTS = 256 * MiB
MAX_MESSAGE = 64 * MiB
MAX_FIELDS = 16 * MiB  # from the guest: room for printed output
MAX_LINE = MAX_FIELDS + MAX_MESSAGE
MAX_CODE = 4 * MiB
MAX_DEPTH = 200
MAX_PRINTED = 1 * MiB
MAX_CALLS_AT_ONCE = 32
MAX_OUTPUT_BYTES = 1024 * MiB
MAX_OUTPUT_FILES = 10_000
MAX_CHECKPOINT = 64 * MiB

HEARTBEAT_SECONDS = 2
