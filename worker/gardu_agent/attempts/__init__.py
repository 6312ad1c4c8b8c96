"""An attempt's life on one node. `attempt.py` lists the steps, and each has a file here."""
