"""One turn of an agent, on a model API or a coding agent, and its transcript."""
