"""The ledger, wallets, holds, promotional credit and prices."""
