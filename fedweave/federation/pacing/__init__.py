"""Plays rounds that do not wait for their slowest clients: over-selection and buffering."""
