"""From a module to a checked program. No other code patches torch."""
