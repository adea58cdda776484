"""Compresses the models in messages: `uploads` on the way up, and `downlink` on the way down."""
