"""The `sandbox_rlm` logger. Waits are warnings, because those are shown even where logging is not set up."""

import logging

logger = logging.getLogger("sandbox_rlm")
