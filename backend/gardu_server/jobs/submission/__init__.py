"""Step 1: a spec is priced, checked and put in the queue."""
