"""Installs agents from git repositories and files, and keeps them current."""
