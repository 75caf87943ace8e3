"""A session-aware policy server for autoregressive-diffusion robot models."""

from os import PathLike
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dreamserve.server.local import LocalPolicy

__all__ = ["load"]


def load(model: "str | PathLike[str]", **settings: Any) -> "LocalPolicy":
    """The model in this process, with openpi's `infer` and `reset`. Settings have the config file's names.

    with dreamserve.load("owner/model", dtype="fp8") as policy:
        actions = policy.infer(observation)["actions"]
    """
    from dreamserve.config import settings_from_python
    from dreamserve.loading.home import keep_compiled_code

    config = settings_from_python(model, settings)
    keep_compiled_code()

    from dreamserve.server.local import LocalPolicy

    return LocalPolicy(config)
