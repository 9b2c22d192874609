"""Embedded models, which run on this machine without a server."""
