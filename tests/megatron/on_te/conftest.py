"""Megatron with Transformer Engine's real Python. ../test_on_te.py starts a process for these."""

from tests.support.te_source import current_setup

collect_ignore_glob = [] if current_setup() else ["*"]
