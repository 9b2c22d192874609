"""Installing agents from git repositories and files, and keeping them current."""
