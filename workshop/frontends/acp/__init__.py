"""An agent inside an editor, by the Agent Client Protocol. docs/editors.md describes it."""
