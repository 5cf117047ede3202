# Rank 16 on the attention and MLP layers.
{}
