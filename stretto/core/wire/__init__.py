"""All that is stored or sent: plans, requests, calls, journals and events."""
