"""Where what is learnt about a device is kept. All of it is disposable, so no trouble with a file there is an error."""

import json
import os
from contextlib import suppress
from pathlib import Path

import platformdirs

from vkaccel.native.adapters import Adapter

_MOST_BYTES = 2**24


def cache_file(adapter: Adapter, stem: str, suffix: str) -> Path:
    folder = os.environ.get("VKACCEL_CACHE_DIR") or platformdirs.user_cache_dir("vkaccel")
    return Path(folder, f"{stem}-{adapter.cache_key}{suffix}")


def tuning_file(adapter: Adapter) -> Path:
    return cache_file(adapter, "tuning", ".json")


def tuned(adapter: Adapter) -> dict[str, str]:
    """The winners that `vkaccel tune` found, by site."""
    with suppress(OSError, ValueError, RecursionError), tuning_file(adapter).open("rb") as file:
        if isinstance(stored := json.loads(file.read(_MOST_BYTES)), dict):
            return {site: name for site, name in stored.items() if isinstance(name, str)}
    return {}
