"""What an import can read, one file for each kind. `base` says what a source must do."""
