# Bayesian search: later trials go where earlier ones did well.
method: tpe
