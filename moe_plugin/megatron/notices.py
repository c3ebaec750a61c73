"""The level of the log lines that tell a user what the plugin has done in their job."""

import logging

# Most jobs hide any level below WARNING, and Megatron-Bridge by default drops WARNING itself.
NOTICE = logging.WARNING + 1
logging.addLevelName(NOTICE, "NOTICE")
