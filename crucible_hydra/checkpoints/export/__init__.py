"""Downloading a checkpoint as a PEFT adapter or a merged model."""
