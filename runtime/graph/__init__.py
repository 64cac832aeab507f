"""The canonical graph's building blocks, and the rewrites that lower it for each back end."""
