"""Snapshots of a folder, kept by git in the data folder. docs/undo.md describes them."""
