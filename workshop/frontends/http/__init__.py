"""What the panel and the Chat Completions endpoint share as HTTP servers."""
