"""What happens around every step: its scope, calls, budgets, approvals and children."""
