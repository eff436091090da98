"""Under `within=`, model calls wait for a provider's batch, and hold nothing meanwhile."""
