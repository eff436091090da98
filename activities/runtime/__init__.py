"""What happens around every call: receipts, leases, heartbeats and deltas."""
