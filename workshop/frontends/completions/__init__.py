"""Agents as the models of a Chat Completions endpoint. docs/serving.md describes it."""
