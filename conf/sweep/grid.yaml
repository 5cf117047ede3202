# Every combination, trained to the end.
method: grid
