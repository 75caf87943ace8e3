"""What must be set before torch is imported."""

import os
from pathlib import Path


def keep_compiled_code() -> None:
    """torch's own default is under /tmp, which a reboot or a service's private /tmp empties."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache / "dreamserve" / "inductor"))
