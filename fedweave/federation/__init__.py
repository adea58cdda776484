"""The runtime of a federation: its state, its protocol, a round, and the transports."""
