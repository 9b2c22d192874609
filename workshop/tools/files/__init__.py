"""The file tools: read, write, edit, ls, find and grep."""
