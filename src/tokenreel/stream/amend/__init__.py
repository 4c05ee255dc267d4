"""Changes a run from a step on, by adding phases to its plan. What came before stays the same."""
