"""Step 3: a placed job becomes an attempt, and its nodes learn what to run."""
