# A checkpoint at every evaluation; the best two and the latest are kept.
{}
