rank: 4
