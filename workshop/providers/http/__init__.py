"""Models that a server offers over HTTP, with one module for each wire protocol."""
