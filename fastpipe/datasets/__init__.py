"""From what the user wrote and what the store holds, to the fields of a sample."""
