"""A recorded run, written out for people: as text, Markdown, a page, a trace, or its prompts."""
