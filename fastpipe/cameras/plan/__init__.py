"""What is to be done to each frame: settings, random draws, geometry and colour."""
