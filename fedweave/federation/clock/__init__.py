"""Simulated time: each client's speed, links and absences, and the clock that they move."""
