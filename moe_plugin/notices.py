"""The log lines that tell a user what the plugin has done in their job."""

import functools
import logging
import os

# Most jobs hide any level below WARNING, and Megatron-Bridge by default drops WARNING itself.
NOTICE = logging.WARNING + 1
logging.addLevelName(NOTICE, "NOTICE")


@functools.cache
def say_once(message: str) -> None:
    """However many layers or calls have the same thing to say."""
    logging.getLogger(__name__).log(NOTICE, message)


def is_first_process() -> bool:
    """Of those that torchrun has started. This needs no process group."""
    return os.environ.get("RANK", "0") == "0"
