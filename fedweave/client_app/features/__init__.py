"""Computes a frozen body's features once, and finds them again by content."""
