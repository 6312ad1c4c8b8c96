"""Step 4: nodes report on a running attempt, and the meter charges for it."""
