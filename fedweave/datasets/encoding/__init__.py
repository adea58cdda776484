"""Agrees across sites on how raw values become a network's inputs, and encodes them so."""
