"""The `fastpipe` command."""
