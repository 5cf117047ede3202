# AdamW at a constant rate.
{}
