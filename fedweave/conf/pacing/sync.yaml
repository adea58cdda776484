name: sync
over_select: null  # start so many times the clients that a round needs, and take the first
buffer: null       # only for pacing=buffered
