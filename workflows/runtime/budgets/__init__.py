"""What each step spends, and holding it to the budgets around it."""
