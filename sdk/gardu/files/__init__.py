"""Code folders, archives, chunks and text files."""
