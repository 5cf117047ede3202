# The same search, and trials that fall behind are stopped early.
method: asha
