"""Files in, patients out."""
