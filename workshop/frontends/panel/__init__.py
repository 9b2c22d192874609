"""The web panel: one page on loopback that starts runs, follows them and edits agents."""
