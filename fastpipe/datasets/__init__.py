"""What a sample is: from what the user wrote and what the sources hold, to its fields."""
