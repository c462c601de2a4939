"""A rollout engine on stock SGLang servers.

The trainer's processes never import SGLang. Only a server's process does, and the subprocess that checks its arguments.
"""

SGLANG_VERSION = "0.5.23"
