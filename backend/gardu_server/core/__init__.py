"""What every feature stands on: settings, transactions, wake-ups and the outbox."""
