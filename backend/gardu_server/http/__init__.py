"""What every route shares, and the app that joins them."""
