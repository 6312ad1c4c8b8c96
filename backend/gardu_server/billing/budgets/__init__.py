"""Monthly budgets for projects and members."""
