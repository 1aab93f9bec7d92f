"""The `sare` command."""
