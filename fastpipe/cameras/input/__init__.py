"""Finds the cameras in a batch, and brings their frames into one form."""
