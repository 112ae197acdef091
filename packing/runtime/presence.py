"""Telling whether there is a Ray to run on, without importing Ray."""

import os
import sys

_RAY_JOB_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"  # `ray job submit` sets it


def has_cluster() -> bool:
    """Tell whether there is a Ray to run on already, so that no embedded one has to be started."""
    ray = sys.modules.get("ray")
    has_address = os.environ.get("RAY_ADDRESS", "") not in ("", "local")
    return bool(ray and ray.is_initialized()) or has_address or _RAY_JOB_VARIABLE in os.environ
