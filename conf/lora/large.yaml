rank: 64
