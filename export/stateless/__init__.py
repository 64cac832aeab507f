"""Any module as a graph with no state, which is right at every shape within the limits."""
