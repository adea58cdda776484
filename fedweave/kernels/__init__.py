"""Quicker ways for a CPU to compute the same layers on small images."""
