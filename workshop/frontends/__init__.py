"""The front ends. Each draws a run's events and posts what the operator does."""
