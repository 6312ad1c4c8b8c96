"""The ledger, wallets, holds and prices."""
