"""The journal in PostgreSQL, which several machines share. It needs the `cluster` extra."""
