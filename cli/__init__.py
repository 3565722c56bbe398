"""The `epsilo` command: parse, call, print."""
