"""The verbs that work on tensors and on models in memory."""
