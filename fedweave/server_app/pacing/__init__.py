"""Decides whom a round waits for: all of its clients, or only the first."""
