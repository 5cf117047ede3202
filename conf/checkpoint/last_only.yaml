every: 0
