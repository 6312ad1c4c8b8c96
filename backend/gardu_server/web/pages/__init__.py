"""What each page reads. Its text and its forms are in its template."""
