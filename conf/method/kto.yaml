# Training on single answers that are labelled good or bad.
name: kto
