"""Stock SGLang servers as an engine. Only `launcher` and `cpu` import SGLang, and they run in the server's process."""

SGLANG_VERSION = "0.5.23"
