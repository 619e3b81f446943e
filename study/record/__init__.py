"""The ledger, which is the truth about a study, with its upgrades, its storage and who holds it."""
