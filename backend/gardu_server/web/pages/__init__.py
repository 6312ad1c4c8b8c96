"""What each page reads. Its words and its forms are in the template of the same name."""
