"""Holding a back end to recorded results, without torch. docs/parity.md explains the method."""
