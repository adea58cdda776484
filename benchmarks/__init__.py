"""Speed and memory, measured from outside the processes. See docs/results.md."""
