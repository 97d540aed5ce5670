"""Image files where they lie: a row for each file, and a label for each if there are any."""
