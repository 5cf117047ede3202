keep_best: 1
keep_last: 0
