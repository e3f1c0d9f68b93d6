"""The one engine: plans, records, workers, verdicts and the gate."""
