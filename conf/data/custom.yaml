# No preset: give data.train.
{}
