name: buffered
over_select: null  # only for pacing=sync
buffer: null       # updates in a round; half the clients that train at a time, and at most 10
