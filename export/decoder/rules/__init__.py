"""How each operator of the trace moves through time. `derive` looks a node up in these files' `RULES`."""
