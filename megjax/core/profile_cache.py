"""Algorithm timings on disk, one JSON file per problem.

Writers never share a file handle and publish by renaming, so a reader sees a whole file or none.
"""

import hashlib
import json
import logging
import os
import uuid
from pathlib import Path

FORMAT_VERSION = 1

# Seconds by algorithm name. None records a failure.
type Timings = dict[str, float | None]

logger = logging.getLogger("megjax")

# What could not be written, so that a read-only folder does not mean timing again and again.
_unsaved: dict[Path, Timings] = {}


def load(key: dict[str, str]) -> Timings:
    path = _path(key)
    if path in _unsaved:
        return _unsaved[path]
    try:
        entry = json.loads(path.read_text(encoding="utf-8"))
        if entry["format"] != FORMAT_VERSION or entry["key"] != key:
            return {}
        return {name: t if t is None else float(t) for name, t in entry["seconds"].items()}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        logger.warning("ignoring the unreadable cache file %s: %r", path, error)
        return {}


def store(key: dict[str, str], timings: Timings) -> None:
    path = _path(key)
    entry = {"format": FORMAT_VERSION, "key": key, "seconds": timings}
    draft = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(json.dumps(entry, indent=1), encoding="utf-8")
        draft.replace(path)
    except OSError as error:
        logger.warning("cannot save timings to %s: %r", path, error)
        _unsaved[path] = timings


def _path(key: dict[str, str]) -> Path:
    import platformdirs  # Slow to import, and needed only for profiling.

    folder = os.environ.get("MEGJAX_CACHE_DIR") or platformdirs.user_cache_dir("megjax")
    digest = hashlib.sha256(json.dumps([FORMAT_VERSION, key], sort_keys=True).encode())
    return Path(folder, f"{digest.hexdigest()[:32]}.json")
